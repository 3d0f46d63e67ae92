# @package _global_
defaults:
  - /schema/grpo@algo
  - _self_
  - override /model: smollm2_135m

algo:
  groups: ${suit:{simulator:branch, foreign:episode}}
  credit: ${suit:{text:turn, simulator:episode, foreign:episode}}
  gamma: ${suit:{text:1.0, simulator:0.99, foreign:0.99}}
  group_size: ${suit:{sampled:8, cloud:all, gov:all, simulator:8, foreign:8}}
  continuation: ${suit:{simulator:noop, foreign:policy}}
  horizon: 4
  envs: ${suit:{simulator:256, foreign:4, language:6, text:4}}
  rollout_steps: ${suit:{simulator:4, foreign:4, language:1}}
  epochs: ${suit:{simulator:2, foreign:4, language:1}}
  minibatches: ${suit:{simulator:2, foreign:4, language:1}}
  learning_rate: ${suit:{simulator:2e-3, foreign:2e-3, language:2e-4}}
  # A bonus that keeps a short list of moves in play would teach a model that writes to ramble.
  entropy_bonus: ${suit:{simulator:0.1, foreign:0.01, language:0.8, written:0.0, text:0.0}}
  entropy_schedule: ${suit:{simulator:linear, foreign:linear, language:constant}}
  kl_reference: first
  max_grad_norm: 1.0
