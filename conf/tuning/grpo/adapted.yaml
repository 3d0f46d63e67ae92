groups: episode
continuation: policy
envs: 4
epochs: 4
minibatches: 4
learning_rate: 2e-3
entropy_bonus: 0.01
entropy_schedule: linear
