# @package _global_
# SmolLM2 is distilled from the heuristic.
defaults:
  - override /env: delegation
  - override /algo: distil
  - override /model: smollm2_135m

env:
  task: easy
  curriculum:
    enabled: false
model:
  view: terse
total_steps: 1400
algo:
  student_share: 0.5  # an early student stops at once, and would seldom see the later states
eval:
  episodes: 100
  every: 0
