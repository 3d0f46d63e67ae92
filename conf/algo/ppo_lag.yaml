# @package _global_
defaults:
  - /schema/ppo_lag@algo
  - /shared/ppo@algo
  - _self_

eval:
  mode: sample  # the best policy under a constraint may be a random one
