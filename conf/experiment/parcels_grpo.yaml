# @package _global_
# Run `parcels_sft` first. A question about a parcel can be answered only by calling a tool and reading its result.
defaults:
  - override /env: prompts
  - override /algo: grpo
  - override /model: smollm2_135m

init_from: runs/parcels_sft
total_steps: 1280
env:
  data: examples/data/parcels.jsonl
  rewards: [exact_match]
  tools: [examples.parcels:track]
  max_turns: 2
algo:
  envs: 4
model:
  max_new_tokens: 36
eval:
  episodes: 90
  every: 0
