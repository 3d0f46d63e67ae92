defaults:
  - /schema/language@_here_
  - _self_

name: unsloth/gemma-2b-it-bnb-4bit
four_bit: true
checkpointing: true
pack_tokens: 1024
