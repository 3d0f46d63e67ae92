# @package _global_
# Beats the heuristic narrowly, with one network for all four agents; see docs/results.md.
defaults:
  - override /env: sensors
  - override /algo: ppo
  - override /model: set

total_steps: 5_000_000
env:
  task: hard
  curriculum:
    enabled: false
algo:
  learning_rate: 5e-3
  team_spirit: 1.0  # otherwise the agents compete for targets
eval:
  episodes: 1000
  validation_episodes: 100
