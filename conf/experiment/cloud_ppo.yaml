# @package _global_
# Beats the heuristic narrowly; see docs/results.md. With less entropy it never learns to downsize.
defaults:
  - override /env: cloud
  - override /algo: ppo
  - override /model: set

total_steps: 3_000_000
env:
  task: hard
model:
  hidden: [32]
algo:
  gamma: 0.92
  gae_lambda: 0.4
  learning_rate: 4e-3
  entropy_bonus: 0.15
  entropy_schedule: constant
eval:
  episodes: 1000
