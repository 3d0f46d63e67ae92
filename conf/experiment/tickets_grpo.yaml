# @package _global_
# A prompt file and a reward in TRL's form: find the order number among a ticket's other numbers.
defaults:
  - override /env: prompts
  - override /algo: grpo
  - override /model: smollm2_135m

total_steps: 1280
env:
  data: examples/data/tickets.jsonl
  rewards: [examples.tickets:closeness, last_number]
  reward_weights: [1, 0]  # the second only measures: whether the number is right, however it is put
algo:
  envs: 4
model:
  max_new_tokens: 16
eval:
  episodes: 100
  every: 0
