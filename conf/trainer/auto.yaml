defaults:
  - /schema/trainer@_here_
  - _self_

accelerator: auto
devices: 1
