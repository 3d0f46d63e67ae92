# A `TextEnv` of your own.
defaults:
  - /schema/text@_here_
  - _self_

_target_: ???
