defaults:
  - /schema/network@_here_
  - _self_

_target_: opsarena.policies.networks.set.SetNetwork
hidden: [48]
activation: relu
