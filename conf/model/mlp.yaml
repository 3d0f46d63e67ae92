defaults:
  - /schema/network@_here_
  - _self_

kind: mlp
hidden: ${suit:{simulator:[128,128], foreign:[64,64]}}
activation: ${suit:{simulator:relu, foreign:tanh}}
