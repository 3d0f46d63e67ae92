# An encoder for each picture and each short text of an observation, and then an MLP.
defaults:
  - /schema/network@_here_
  - _self_

_target_: opsarena.policies.networks.mlp.Mlp
hidden: [64]
encoder: {}
