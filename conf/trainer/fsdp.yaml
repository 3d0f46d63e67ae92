defaults:
  - ddp
  - _self_

strategy: fsdp
precision: bf16-mixed
