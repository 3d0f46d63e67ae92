# @package _global_
# The defaults are RL Zoo's settings and budget for CartPole.
defaults:
  - /schema/sb3_qrdqn@algo
  - _self_
  - override /model: wide_mlp

total_steps: 50_000
algo:
  _target_: opsarena.algos.off_policy.QRDQN
