# @package _global_
defaults:
  - /schema/sft@algo
  - _self_
  - override /model: smollm2_135m

algo:
  teacher: ${suit:{text:answers, simulator:heuristic, foreign:heuristic}}
  epochs: 1
  learning_rate: 3e-4
  max_grad_norm: 1.0
total_steps: null  # every example, once in each epoch
