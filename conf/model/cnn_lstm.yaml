defaults:
  - cnn
  - _self_

_target_: opsarena.policies.networks.lstm.Lstm
