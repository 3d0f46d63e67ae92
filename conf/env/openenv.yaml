defaults:
  - /schema/remote@_here_
  - _self_

url: ???
