# @package _global_
# One network for all four agents, which is told whom it acts for; see docs/results.md.
defaults:
  - override /env: sensors
  - override /algo: ppo
  - override /model: set

total_steps: 3_000_000
env:
  task: hard
  curriculum:
    enabled: false
algo:
  learning_rate: 5e-3
  entropy_bonus: 0.1
eval:
  episodes: 1000
  validation_episodes: 100
