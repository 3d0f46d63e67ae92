envs: 256
rollout_steps: 32
epochs: 2
minibatches: 8
gamma: 1.0  # a day in gov takes one to three steps, so any discount would favour ending it early
gae_lambda: 0.85
learning_rate: 2e-3
entropy_bonus: 0.03
entropy_schedule: linear
target_kl: 0.05
