# @package _global_
defaults:
  - /schema/grpo@algo
  - _self_
  - override /model: smollm2_135m

algo:
  groups: ${suit:{simulator:branch, foreign:episode}}
  group_size: ${suit:{sampled:8, cloud:all, gov:all, simulator:8, foreign:8}}
  continuation: ${suit:{simulator:noop, foreign:policy}}
  horizon: 4
  envs: ${suit:{simulator:256, foreign:4, language:6}}
  rollout_steps: ${suit:{simulator:4, foreign:4, language:1}}
  epochs: ${suit:{simulator:2, foreign:4, language:1}}
  minibatches: ${suit:{simulator:2, foreign:4, language:1}}
  learning_rate: ${suit:{simulator:2e-3, foreign:2e-3, language:2e-4}}
  entropy_bonus: ${suit:{simulator:0.1, foreign:0.01, language:0.8}}
  entropy_schedule: ${suit:{simulator:linear, foreign:linear, language:constant}}
  max_grad_norm: 1.0
