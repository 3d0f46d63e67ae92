total_steps: 200_000
eval:
  episodes: 100
  validation_episodes: 20
