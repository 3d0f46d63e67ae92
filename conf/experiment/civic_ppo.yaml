# @package _global_
# Level with the heuristic or just ahead; see docs/results.md.
defaults:
  - override /env: civic
  - override /algo: ppo
  - override /model: mlp

total_steps: 2_500_000
env:
  task: social_crisis
  curriculum:
    enabled: false
eval:
  episodes: 1000
