defaults:
  - /schema/simulator@_here_
  - _self_
  - /tuning/gov@_here_: null

_target_: opsarena.simulators.gov.Gov
task: mixed_urgency_medium
