envs: 256
rollout_steps: 4
epochs: 2
minibatches: 4
learning_rate: 3e-3
