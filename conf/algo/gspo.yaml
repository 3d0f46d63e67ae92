# @package _global_
# GSPO: one ratio for each reply, with a narrow clip. That matters from the second update on a batch.
defaults:
  - grpo
  - _self_

algo:
  ratio: sequence
  scale: group
  clip: 3e-4
  clip_high: 4e-4
