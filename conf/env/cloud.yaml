defaults:
  - /schema/simulator@_here_
  - _self_

name: cloud
task: ${suit:{simulator:medium, language:easy}}
