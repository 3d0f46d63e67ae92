total_steps: 3_000
eval:
  episodes: 60
  validation_episodes: 10
  every: 1000
