gae_lambda: 0.8
