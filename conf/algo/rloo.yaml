# @package _global_
# RLOO: REINFORCE on whole replies, each against the mean of the others in its group.
defaults:
  - grpo
  - _self_

algo:
  baseline: leave_one_out
  ratio: product
  scale: none
