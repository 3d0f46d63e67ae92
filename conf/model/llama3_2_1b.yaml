defaults:
  - /schema/language@_here_
  - _self_

_target_: opsarena.policies.llm.policy.LanguagePolicy
name: unsloth/Llama-3.2-1B-Instruct
