defaults:
  - /schema/remote@_here_
  - _self_

_target_: opsarena.envs.adapters.batch.open_batch
url: ???
