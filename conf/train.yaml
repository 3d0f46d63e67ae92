# `suit` picks a default for the kind of run: a network on one of our simulators, a network on a
# foreign (Gymnasium, PettingZoo or OpenEnv) environment, a language model on either, or a text task.
# An environment's name picks it out.
defaults:
  - schema/run
  - schema/eval@eval
  - schema/hub@hub
  - _self_
  - env: cloud
  - model: mlp
  - algo: ppo  # after `model`, so that an algorithm can choose its own default model
  - trainer: auto
  - logger: mlflow
  - experiment: null
  - debug: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
total_steps: ${suit:{simulator:2_000_000, foreign:200_000, language:3_000, text:3_200}}
max_minutes: null
run_dir: null
init_from: null

eval:
  episodes: ${suit:{simulator:500, foreign:100, language:60, text:200}}
  validation_episodes: ${suit:{simulator:200, foreign:20, language:10, text:50}}
  every: ${suit:{simulator:null, foreign:null, language:1000}}

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${run_dir}
    subdir: ${hydra.job.num}
