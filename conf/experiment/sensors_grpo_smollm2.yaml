# @package _global_
# One frozen base, and an adapter for each of the four agents. It has no teacher, and `sensors_language` does far better.
defaults:
  - override /env: sensors
  - override /algo: grpo
  - override /model: smollm2_135m

total_steps: 240
env:
  task: easy
model:
  share_parameters: false
algo:
  envs: 6
  group_size: 8
  continuation: noop
  horizon: 2  # a proposal, and then command's turn, in which it is paid
  scale: batch
  entropy_bonus: 0.2
  entropy_schedule: constant
eval:
  episodes: 30
  every: 0
