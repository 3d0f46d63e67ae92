defaults:
  - /schema/trainer@_here_
  - _self_

accelerator: gpu
devices: 1
