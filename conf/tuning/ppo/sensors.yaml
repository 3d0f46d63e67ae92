gamma: 0.85
gae_lambda: 0.5
entropy_bonus: 0.08
