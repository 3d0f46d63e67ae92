# @package _global_
# GRPO after a very short warm start. Under a random continuation, putting a good move off has a price.
defaults:
  - override /env: gov
  - override /algo: grpo
  - override /model: smollm2_135m

env:
  task: district_backlog_easy
  curriculum:
    enabled: false
model:
  view: terse
stages:
  warm: [algo=distil, total_steps=80]
init_from: warm
total_steps: 1200
algo:
  envs: 8
  continuation: random
  futures: 8
  horizon: 60
  gamma: 1.0
  learning_rate: 4e-4
  entropy_bonus: 0.5
  entropy_schedule: linear
eval:
  episodes: 40
  every: 0
