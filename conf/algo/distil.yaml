# @package _global_
defaults:
  - /schema/distil@algo
  - /tuning/distil@algo: null
  - _self_
  - override /model: smollm2_135m

algo:
  _target_: opsarena.algos.distil.Distil
  max_grad_norm: 1.0
