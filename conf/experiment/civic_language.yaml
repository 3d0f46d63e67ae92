# @package _global_
# SmolLM2 is distilled from the heuristic.
defaults:
  - override /env: civic
  - override /algo: distil
  - override /model: smollm2_135m

env:
  task: social_crisis
  curriculum:
    enabled: false
model:
  view: terse
total_steps: 900
algo:
  envs: 4
  stagger: true
eval:
  episodes: 30
  every: 0
