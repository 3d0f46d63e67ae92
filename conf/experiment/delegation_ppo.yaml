# @package _global_
# Beats the heuristic by a wide margin, by remembering hints and results; see docs/results.md.
defaults:
  - override /env: delegation
  - override /algo: ppo
  - override /model: lstm

total_steps: 1_000_000
env:
  task: hard
  curriculum:
    enabled: false
eval:
  episodes: 1000
