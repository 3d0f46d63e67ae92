envs: 16
rollout_steps: 16
epochs: 4
minibatches: 4
learning_rate: 3e-3
