defaults:
  - /schema/prompts@_here_
  - _self_

_target_: opsarena.envs.text.prompts.PromptsBatch
data: ???
rewards: ???
