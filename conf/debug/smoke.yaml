# @package _global_
# One small iteration and a few episodes: does everything fit together?
defaults:
  - override /logger: none

total_steps: 1
algo:
  envs: 2
eval:
  episodes: 2
  validation_episodes: 2
