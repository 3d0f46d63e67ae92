# @package _global_
# The warm start for `reverse_grpo`: a few answers, which show that the reply is a bare list.
defaults:
  - override /env: reasoning_gym
  - override /algo: sft
  - override /model: smollm2_135m

run_dir: runs/reverse_sft
env:
  id: word_sequence_reversal
  kwargs: {min_words: 2, max_words: 2}
algo:
  examples: 24
  batch_size: 4
eval:
  episodes: 0
