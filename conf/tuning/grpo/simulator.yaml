groups: branch
continuation: noop
envs: 256
epochs: 2
minibatches: 2
learning_rate: 2e-3
entropy_bonus: 0.1
entropy_schedule: linear
