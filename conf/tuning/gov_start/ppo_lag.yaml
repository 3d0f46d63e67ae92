defaults:
  - ppo
  - _self_

algo:  # rollouts are long, so the multipliers have few iterations in which to settle
  proportional: 0.5
  integral: 0.05
