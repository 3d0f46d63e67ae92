defaults:
  - /schema/language@_here_
  - _self_

_target_: opsarena.policies.llm.policy.LanguagePolicy
name: Qwen/Qwen3-4B-Instruct-2507
