# @package _global_
# The warm start for `parcels_grpo`: 40 chats that show a tool being called, for one of its three kinds of question.
defaults:
  - override /env: prompts
  - override /algo: sft
  - override /model: smollm2_135m

run_dir: runs/parcels_sft
env:
  data: examples/data/parcels.jsonl
  rewards: [exact_match]
  tools: [examples.parcels:track]
  max_turns: 2
algo:
  teacher: examples/data/parcel_chats.jsonl
  batch_size: 4
  learning_rate: 5e-4
eval:
  episodes: 0
