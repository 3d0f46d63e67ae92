defaults:
  - /schema/simulator@_here_
  - _self_

name: civic
task: stabilize_economy
