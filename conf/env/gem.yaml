defaults:
  - /schema/game@_here_
  - _self_

name: gem
id: ???
