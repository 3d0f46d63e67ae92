defaults:
  - /schema/language@_here_
  - _self_

_target_: opsarena.policies.llm.policy.LanguagePolicy
name: unsloth/gemma-2b-it-bnb-4bit
four_bit: true
checkpointing: true
pack_tokens: 1024
