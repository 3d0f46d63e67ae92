defaults:
  - /schema/simulator@_here_
  - _self_

name: delegation
task: ${suit:{simulator:medium, language:easy}}
