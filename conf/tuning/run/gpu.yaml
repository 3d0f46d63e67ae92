total_steps: 25_600
eval:
  episodes: 200
  validation_episodes: 50
  every: null
