# @package _global_
# Dr. GRPO: neither a reply's length nor its group's spread changes its weight.
defaults:
  - grpo
  - _self_

algo:
  average: constant
  scale: none
