format: 1
env:
  name: gym
  id: CartPole-v1
  kwargs: {}
  wrappers: []
  noop_action: null
  max_episode_steps: null
  workers: 0
  text: {}
  text_file: null
algo:
  name: grpo
  envs: 2
  epochs: 4
  learning_rate: 0.002
  learning_rate_schedule: linear
  max_grad_norm: 1.0
  temperature: 1.0
  cost_limits: {}
  rollout_steps: 8
  minibatches: 4
  gamma: 0.99
  clip: 0.2
  clip_high: null
  clip_schedule: constant
  entropy_bonus: 0.01
  entropy_schedule: linear
  kl_penalty: 0.0
  kl_estimator: exact
  team_spirit: 0.0
  illegal_penalty: 0.1
  groups: branch
  group_size: 8
  horizon: 2
  continuation: policy
  scale: batch
  ratio: token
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
run_dir: gym
init_from: null
