# @package _global_
# The warm start for `needle_grpo`: a few answers, which show that the reply is a bare name.
defaults:
  - override /env: reasoning_gym
  - override /algo: sft
  - override /model: smollm2_135m

run_dir: runs/needle_sft
env:
  id: needle_haystack
  kwargs: {min_num_statements: 3, max_num_statements: 4}
algo:
  examples: 24
  batch_size: 4
eval:
  episodes: 0
