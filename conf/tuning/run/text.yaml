total_steps: 3_200
eval:
  episodes: 200
  validation_episodes: 50
