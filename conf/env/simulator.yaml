# A `Simulator` of your own.
defaults:
  - /schema/simulator@_here_
  - _self_

_target_: ???
