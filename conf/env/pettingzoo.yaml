defaults:
  - /schema/foreign@_here_
  - _self_

name: pettingzoo
id: ???
