# @package _global_
# SmolLM2 is distilled from the heuristic, and GRPO then scores each budget by letting the heuristic finish the term.
defaults:
  - override /env: civic
  - override /algo: grpo
  - override /model: smollm2_135m

env:
  task: social_crisis
  curriculum:
    enabled: false
model:
  view: terse
stages:
  warm: [algo=distil, algo.envs=4, algo.stagger=true, total_steps=240]
init_from: warm
total_steps: 400
algo:
  envs: 4
  stagger: true
  continuation: heuristic
  futures: 8
  horizon: 50
  gamma: 1.0
  learning_rate: 3e-4
  learning_rate_schedule: linear
  entropy_bonus: 0.1
  entropy_schedule: linear
eval:
  episodes: 30
  every: 0
