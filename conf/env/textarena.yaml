defaults:
  - /schema/game@_here_
  - _self_

name: textarena
id: ???
