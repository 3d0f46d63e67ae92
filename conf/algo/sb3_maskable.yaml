defaults:
  - /schema/sb3@_here_
  - /shared/ppo@_here_
