format: 1
env:
  name: gym
  system_prompt: null
  max_turns: null
  reply:
    choices: null
    regex: null
    json_schema: null
  id: CartPole-v1
  kwargs: {}
  wrappers: []
  noop_action: null
  max_episode_steps: null
  workers: 0
  vectorised: false
  text: {}
  text_file: null
  parser: null
algo:
  name: ppo
  envs: 2
  epochs: 6
  learning_rate: 0.001
  learning_rate_schedule: linear
  max_grad_norm: 0.5
  temperature: 1.0
  cost_limits: {}
  rollout_steps: 8
  minibatches: 8
  gamma: 0.99
  clip: 0.2
  clip_high: null
  clip_schedule: constant
  entropy_bonus: 0.05
  gaussian_entropy: 0.1
  entropy_schedule: linear
  kl_penalty: 0.0
  kl_reference: first
  kl_estimator: exact
  team_spirit: 0.0
  illegal_penalty: 0.1
  gae_lambda: 0.95
  value_weight: 0.5
  target_kl: 0.05
  normalise_rewards: true
model:
  kind: mlp
  hidden:
  - 4
  activation: tanh
  memory: 64
  normalise_observations: true
  initial_std: 0.6
  share_parameters: true
  central_critic: false
sampler: {}
callbacks:
  early_stopping:
    _target_: lightning.pytorch.callbacks.EarlyStopping
    monitor: validation/return
    mode: max
    patience: 100
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  threads: null
  checkpoint_seconds: 60.0
  keep_checkpoints: 0
  detect_anomaly: false
  max_time: null
  profiler: null
  plugins: []
  deterministic: null
  benchmark: null
  log_every_n_steps: 1
  enable_progress_bar: true
  enable_model_summary: false
logger:
  name: none
  experiment: opsarena
  run_name: null
eval:
  episodes: 3
  seed: 0
  every: null
  validation_episodes: 4
  mode: greedy
  checkpoint: final
  baselines: {}
  endpoints: {}
  samples: 1
  planner: false
  opponent: self
hub:
  repo: null
  checkpoints: false
  private: true
seed: 0
total_steps: 32
max_minutes: null
run_dir: callbacks
init_from: null
