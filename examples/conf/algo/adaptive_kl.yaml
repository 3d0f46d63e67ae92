defaults:
  - ppo
  - _self_

_target_: examples.adaptive_kl.AdaptiveKL
wanted_kl: 0.02
target_kl: null
