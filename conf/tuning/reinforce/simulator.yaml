envs: 64
gamma: 1.0
learning_rate: 3e-3
entropy_bonus: 0.05
