format: 1
env:
  name: gov
  task: mixed_urgency_medium
  scenario: {}
  scenario_file: null
  curriculum:
    enabled: true
    metric: null
    promote_at: null
    demote_below: null
    window: null
    deadlines: null
algo:
  name: ppo_lag
  envs: 2
  epochs: 2
  learning_rate: 0.002
  learning_rate_schedule: linear
  max_grad_norm: 0.5
  temperature: 1.0
  cost_limits: {}
  rollout_steps: 8
  minibatches: 8
  gamma: 1.0
  clip: 0.2
  clip_high: null
  clip_schedule: constant
  entropy_bonus: 0.03
  entropy_schedule: linear
  kl_penalty: 0.0
  kl_estimator: exact
  team_spirit: 0.0
  illegal_penalty: 0.1
  gae_lambda: 0.85
  value_weight: 0.5
  target_kl: 0.05
  normalise_rewards: true
  proportional: 0.5
  integral: 0.05
  derivative: 0.0
  max_multiplier: 100.0
model:
  kind: lstm
  hidden:
  - 4
  activation: relu
  memory: 2
  normalise_observations: true
  initial_std: 0.6
  share_parameters: true
  central_critic: false
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  threads: null
  checkpoint_seconds: 60.0
  keep_checkpoints: 0
  detect_anomaly: false
logger:
  name: none
  experiment: opsarena
  run_name: null
eval:
  episodes: 3
  seed: 0
  every: 32
  validation_episodes: 2
  mode: greedy
  checkpoint: final
  baselines: {}
  planner: false
  opponent: self
seed: 0
total_steps: 32
max_minutes: null
run_dir: network
init_from: null
