defaults:
  - /schema/game@_here_
  - _self_

name: reasoning_gym
id: ???
