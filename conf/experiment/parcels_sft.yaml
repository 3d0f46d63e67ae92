# @package _global_
# The warm start for `parcels_grpo`: 40 chats in which a tool is called and one word of its result is given.
# No fact is favoured: a model that is sure of one gives tied groups, from which GRPO learns nothing.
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
