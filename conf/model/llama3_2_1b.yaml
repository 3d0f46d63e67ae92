defaults:
  - /schema/language@_here_
  - _self_

name: unsloth/Llama-3.2-1B-Instruct
checkpointing: true
