envs: 8
rollout_steps: 1
epochs: 1
minibatches: 1
learning_rate: 5e-4
