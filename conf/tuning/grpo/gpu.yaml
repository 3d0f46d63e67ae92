envs: 32
learning_rate: 2e-4
