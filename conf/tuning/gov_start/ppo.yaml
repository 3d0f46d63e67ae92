# What is left to gain over the heuristic is small and comes late, so PPO takes long returns and short steps.
stages:
  warm: [algo=distil, total_steps=400000]
init_from: warm
total_steps: 6_000_000
algo:
  rollout_steps: 128  # the environments keep in step, so a shorter rollout holds only one part of an episode
  epochs: 1
  minibatches: 16
  gae_lambda: 0.98
  learning_rate: 1e-3
  entropy_bonus: 0.002
