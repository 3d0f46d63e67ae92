defaults:
  - /schema/reinforce@_here_
  - _self_

envs: ${suit:{simulator:64, foreign:8, language:4, text:32}}
gamma: ${suit:{cloud:0.93, civic:0.97, sensors:0.85, simulator:1.0, foreign:0.99, text:1.0}}
learning_rate: ${suit:{simulator:3e-3, foreign:5e-3, language:2e-4}}
entropy_bonus: ${suit:{simulator:0.05, foreign:0.01, language:0.03, written:0.0, text:0.0}}
entropy_schedule: linear
kl_reference: first
