defaults:
  - /schema/logger@_here_
  - _self_

_target_: opsarena.tracking.loggers.TensorBoardLogger
