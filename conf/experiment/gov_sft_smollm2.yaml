# @package _global_
# The warm start for `gov_grpo_smollm2`, which also tests it: SmolLM2 clones the heuristic.
defaults:
  - override /env: gov
  - override /algo: sft
  - override /model: smollm2_135m

run_dir: runs/gov_sft_smollm2
env:
  task: district_backlog_easy
algo:
  examples: 1000
  batch_size: 4
eval:
  episodes: 0
