# @package _global_
# Run `gov_sft_smollm2` first. Each action is scored by letting the heuristic finish the episode.
# The KL penalty keeps most of the warm start; see docs/teaching.md.
defaults:
  - override /env: gov
  - override /algo: grpo
  - override /model: smollm2_135m

init_from: runs/gov_sft_smollm2
total_steps: 480
env:
  task: district_backlog_easy
algo:
  envs: 12
  group_size: all
  continuation: heuristic
  horizon: 90  # a day takes one to three steps, so a shorter horizon would favour ending the day
  gamma: 1.0
  futures: 32
  learning_rate: 3e-5
  entropy_bonus: 0.0
  kl_penalty: 1.0
eval:
  episodes: 60
  every: 0
