defaults:
  - /schema/language@_here_
  - _self_

_target_: opsarena.policies.llm.policy.LanguagePolicy
name: unsloth/Meta-Llama-3.1-8B-Instruct
