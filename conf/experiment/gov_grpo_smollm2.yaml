# @package _global_
# Run `gov_sft_smollm2` first. Each action is scored by letting the heuristic finish the episode.
# It beats random and `blind`, but ends below its warm start; see docs/results.md.
defaults:
  - override /env: gov
  - override /algo: grpo
  - override /model: smollm2_135m

init_from: runs/gov_sft_smollm2
total_steps: 1200
env:
  task: district_backlog_easy
algo:
  envs: 12
  group_size: all
  continuation: heuristic
  horizon: 90  # a day takes one to three steps, so a shorter horizon would favour ending the day
  gamma: 1.0
  learning_rate: 3e-5  # at 1.5e-4 the entropy collapses, and the warm start is lost
  entropy_bonus: 0.3
eval:
  episodes: 60
  every: 0
