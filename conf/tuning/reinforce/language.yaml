envs: 4
learning_rate: 2e-4
entropy_bonus: 0.03
