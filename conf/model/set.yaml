defaults:
  - /schema/network@_here_
  - _self_

kind: set
hidden: [48]
activation: relu
