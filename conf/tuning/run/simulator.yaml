total_steps: 2_000_000
eval:
  episodes: 500
  validation_episodes: 200
