envs: 4
rollout_steps: 8
epochs: 1
minibatches: 4
gae_lambda: 0.8
learning_rate: 2e-4
entropy_bonus: 0.03
target_kl: 0.2
