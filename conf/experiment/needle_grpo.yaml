# @package _global_
# Run `needle_sft` first. reasoning-gym: say who, of three or four people, has some taste.
defaults:
  - override /env: reasoning_gym
  - override /algo: grpo
  - override /model: smollm2_135m

init_from: runs/needle_sft
total_steps: 2240
env:
  id: needle_haystack
  kwargs: {min_num_statements: 3, max_num_statements: 4}
algo:
  envs: 4
model:
  max_new_tokens: 6
eval:
  episodes: 150
  every: 0
