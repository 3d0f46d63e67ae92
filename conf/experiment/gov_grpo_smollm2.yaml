# @package _global_
# No warm start. Each action is scored by letting the heuristic finish the episode, and the results say so.
defaults:
  - override /env: gov
  - override /algo: grpo
  - override /model: smollm2_135m

total_steps: 1200
env:
  task: district_backlog_easy
algo:
  envs: 8
  group_size: all
  continuation: heuristic
  horizon: 90  # a day takes one to three steps, so a shorter horizon would favour ending the day
  gamma: 1.0
  scale: batch
  entropy_bonus: 0.3
  entropy_schedule: constant
eval:
  episodes: 30
  every: 0
