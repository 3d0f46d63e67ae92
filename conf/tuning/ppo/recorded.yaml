learning_rate: 4e-3
entropy_bonus: 0.1
entropy_schedule: linear
