# @package _global_
# The defaults are RL Zoo's settings and budget for Pendulum.
defaults:
  - /schema/sb3_tqc@algo
  - _self_
  - override /model: wide_mlp

total_steps: 20_000
algo:
  _target_: opsarena.algos.off_policy.TQC
