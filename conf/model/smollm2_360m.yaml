defaults:
  - /schema/language@_here_
  - _self_

name: HuggingFaceTB/SmolLM2-360M-Instruct
