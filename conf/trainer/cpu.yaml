defaults:
  - /schema/trainer@_here_
  - _self_

accelerator: cpu
devices: 1
