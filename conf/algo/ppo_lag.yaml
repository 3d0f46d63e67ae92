# @package _global_
defaults:
  - /schema/ppo_lag@algo
  - /shared/ppo@algo
  - _self_

algo:
  # Gov's costs are cheap to meet, so its multipliers are small and need gentle control.
  proportional: ${suit:{gov:0.1, simulator:0.5, foreign:0.5}}
  integral: ${suit:{gov:0.005, simulator:0.05, foreign:0.05}}
eval:
  mode: sample  # the best policy under a constraint may be a random one
