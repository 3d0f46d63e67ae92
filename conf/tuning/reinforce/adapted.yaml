envs: 8
gamma: 0.99
learning_rate: 5e-3
entropy_bonus: 0.01
