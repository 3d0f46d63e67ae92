defaults:
  - /schema/sb3_maskable@_here_
  - /shared/ppo@_here_
