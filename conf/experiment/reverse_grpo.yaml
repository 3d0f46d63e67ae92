# @package _global_
# Run `reverse_sft` first. reasoning-gym: reverse a list of two words.
defaults:
  - override /env: reasoning_gym
  - override /algo: grpo
  - override /model: smollm2_135m

init_from: runs/reverse_sft
total_steps: 1120
env:
  id: word_sequence_reversal
  kwargs: {min_words: 2, max_words: 2}
algo:
  envs: 4
model:
  max_new_tokens: 8
eval:
  episodes: 150
  every: 0
