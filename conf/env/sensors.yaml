defaults:
  - /schema/simulator@_here_
  - _self_

name: sensors
task: ${suit:{simulator:medium, language:easy}}
