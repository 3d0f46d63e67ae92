defaults:
  - /schema/language@_here_
  - _self_

_target_: opsarena.policies.llm.policy.LanguagePolicy
name: unsloth/gemma-3-4b-it
