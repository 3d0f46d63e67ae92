defaults:
  - /schema/network@_here_
  - _self_

kind: mlp
hidden: ${suit:{cloud:[256], civic:[64,64], simulator:[128,128], foreign:[64,64]}}
activation: ${suit:{civic:tanh, simulator:relu, foreign:tanh}}
