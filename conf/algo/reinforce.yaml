defaults:
  - /schema/reinforce@_here_
  - _self_

envs: ${suit:{simulator:64, foreign:8, language:4}}
gamma: ${suit:{cloud:0.93, civic:0.97, sensors:0.85, simulator:1.0, foreign:0.99}}
learning_rate: ${suit:{simulator:3e-3, foreign:5e-3, language:2e-4}}
entropy_bonus: ${suit:{simulator:0.05, foreign:0.01, language:0.03}}
entropy_schedule: linear
