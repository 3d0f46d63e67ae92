# @package _global_
# SmolLM2 is distilled from the heuristic, and plays all four agents with one adapter.
defaults:
  - override /env: sensors
  - override /algo: distil
  - override /model: smollm2_135m

env:
  task: easy
  curriculum:
    enabled: false
model:
  view: terse
total_steps: 900
algo:
  envs: 4
  stagger: true
  stride: 3  # one step is much like the last
eval:
  episodes: 30
  every: 0
