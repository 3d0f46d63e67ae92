# @package _global_
# A small network is trained, SmolLM2 is briefly distilled from it, and GRPO does the rest. No part uses the heuristic.
defaults:
  - override /env: cloud
  - override /algo: grpo
  - override /model: smollm2_135m

env:
  task: easy
  curriculum:
    enabled: false
model:
  view: terse
stages:
  teacher: [algo=ppo, model=set, total_steps=500000]
  warm: [algo=distil, algo.teacher=teacher, total_steps=240]
init_from: warm
total_steps: 1400
algo:
  entropy_bonus: 0.5
eval:
  episodes: 100
  every: 0
