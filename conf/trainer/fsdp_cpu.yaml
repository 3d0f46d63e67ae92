defaults:
  - ddp_cpu
  - _self_

strategy: fsdp
