format: 1
env:
  name: cloud
  task: easy
  scenario:
    steps: 4
  scenario_file: null
  curriculum:
    enabled: true
    metric: null
    promote_at: null
    demote_below: null
    window: null
    deadlines: null
algo:
  name: ppo
  envs: 2
  epochs: 1
  learning_rate: 0.0002
  learning_rate_schedule: linear
  max_grad_norm: 0.5
  temperature: 1.0
  cost_limits: {}
  rollout_steps: 8
  minibatches: 4
  gamma: 0.93
  clip: 0.2
  clip_high: null
  clip_schedule: constant
  entropy_bonus: 0.03
  entropy_schedule: constant
  kl_penalty: 0.0
  kl_estimator: exact
  team_spirit: 0.0
  illegal_penalty: 0.1
  gae_lambda: 0.8
  value_weight: 0.5
  target_kl: 0.2
  normalise_rewards: true
model:
  kind: language
  name: base
  lora:
    rank: 1
    alpha: 32.0
    targets:
    - q_proj
  share_parameters: true
  dtype: float32
  four_bit: false
  checkpointing: false
  pack_tokens: null
  history: 0
  decoding: constrained
  max_new_tokens: 60
  top_k: null
  top_p: 1.0
  reasoning: false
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
run_dir: language
init_from: null
