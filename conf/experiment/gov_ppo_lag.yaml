# @package _global_
# `gov_ppo`, trained to meet the office's three limits; see docs/results.md.
defaults:
  - override /env: gov
  - override /algo: ppo_lag
  - override /model: set

total_steps: 3_000_000
env:
  task: cross_department_hard
  curriculum:
    enabled: false
algo:
  learning_rate: 3e-3
eval:
  episodes: 1000
  validation_episodes: 100
