defaults:
  - /schema/simulator@_here_
  - _self_
  - /tuning/task@_here_: null

_target_: opsarena.simulators.sensors.Sensors
task: medium
