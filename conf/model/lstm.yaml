defaults:
  - /schema/network@_here_
  - /tuning/lstm@_here_: null
  - _self_

_target_: opsarena.policies.networks.lstm.Lstm
