horizon: 10
futures: 16
learning_rate: 4e-4
entropy_schedule: linear
