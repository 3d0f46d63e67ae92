defaults:
  - /schema/ppo@_here_
  - /shared/ppo@_here_
