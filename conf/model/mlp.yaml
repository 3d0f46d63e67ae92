defaults:
  - /schema/network@_here_
  - /tuning/mlp@_here_: null
  - _self_

_target_: opsarena.policies.networks.mlp.Mlp
