defaults:
  - /schema/simulator@_here_
  - _self_

_target_: opsarena.simulators.civic.Civic
task: stabilize_economy
