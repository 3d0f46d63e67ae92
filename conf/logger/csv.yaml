defaults:
  - /schema/logger@_here_
  - _self_

name: csv
