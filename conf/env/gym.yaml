defaults:
  - /schema/foreign@_here_
  - _self_

_target_: opsarena.envs.adapters.batch.open_batch
name: gym
id: ???
