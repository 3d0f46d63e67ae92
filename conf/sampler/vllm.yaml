defaults:
  - /schema/vllm@_here_
  - _self_

_target_: opsarena.rollouts.vllm.VllmSampler
