# @package _global_
# TextArena: see values one at a time, and stop at the highest.
defaults:
  - override /env: textarena
  - override /algo: grpo
  - override /model: smollm2_135m

total_steps: 6000
env:
  id: Secretary-v0
  kwargs: {N: 3}
  reply:
    choices: [accept, continue]
algo:
  envs: 6
  entropy_bonus: 0.5  # the model starts out almost sure to accept
  entropy_schedule: linear
eval:
  episodes: 200
  every: 0
