rollout_steps: 64
epochs: 4
minibatches: 4
gamma: 0.9
gae_lambda: 0.7
learning_rate: 2e-3
entropy_bonus: 0.1
