defaults:
  - /schema/language@_here_
  - _self_

name: openai-community/gpt2
