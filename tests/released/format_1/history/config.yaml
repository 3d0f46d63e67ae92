format: 1
env:
  name: cloud
  task: easy
  scenario:
    steps: 6
  scenario_file: null
  curriculum:
    enabled: true
    metric: null
    promote_at: null
    demote_below: null
    window: null
    deadlines: null
algo:
  name: grpo
  envs: 2
  epochs: 1
  learning_rate: 0.01
  learning_rate_schedule: constant
  max_grad_norm: 1.0
  temperature: 1.0
  cost_limits: {}
  rollout_steps: 1
  minibatches: 1
  gamma: 0.99
  clip: 0.2
  clip_high: null
  clip_schedule: constant
  entropy_bonus: 0.8
  gaussian_entropy: 1.0
  entropy_schedule: constant
  kl_penalty: 0.1
  kl_estimator: exact
  team_spirit: 0.0
  illegal_penalty: 0.1
  groups: branch
  group_size: all
  horizon: 4
  continuation: noop
  scale: batch
  ratio: token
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
  history: 2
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
  every: 1000
  validation_episodes: 2
  mode: greedy
  checkpoint: final
  baselines: {}
  planner: false
  opponent: self
hub:
  repo: null
  checkpoints: false
  private: true
seed: 0
total_steps: 6
max_minutes: null
run_dir: history
init_from: null
