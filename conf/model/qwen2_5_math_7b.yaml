defaults:
  - /schema/language@_here_
  - _self_

_target_: opsarena.policies.llm.policy.LanguagePolicy
name: unsloth/Qwen2.5-Math-7B-Instruct
