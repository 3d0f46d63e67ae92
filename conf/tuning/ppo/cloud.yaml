gamma: 0.93
gae_lambda: 0.5
entropy_bonus: 0.15
entropy_schedule: constant
