defaults:
  - /schema/network@_here_
  - _self_

kind: lstm
memory: 64
hidden: ${suit:{simulator:[128,128], foreign:[64,64]}}
activation: ${suit:{simulator:relu, foreign:tanh}}
