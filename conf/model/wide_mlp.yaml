# For the off-policy learners. A replay buffer outlives any running statistics, so there are none.
defaults:
  - /schema/network@_here_
  - _self_

_target_: opsarena.policies.networks.mlp.Mlp
hidden: [256, 256]
activation: relu
normalise_observations: false
