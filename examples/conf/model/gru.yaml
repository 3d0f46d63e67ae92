defaults:
  - /schema/network@_here_
  - _self_

_target_: examples.gru.Gru
width: 32
