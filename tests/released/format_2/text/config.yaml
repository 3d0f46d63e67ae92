format: 1
env:
  name: prompts
  system_prompt: null
  max_turns: null
  reply:
    choices: null
    regex: null
    json_schema: null
  data: data.jsonl
  subset: null
  prompt_column: prompt
  answer_column: answer
  rewards:
  - length
  reward_weights: null
  expect:
    regex: null
    json_schema: null
  judge:
    url: null
    model: null
    rubric: The reply is correct, and does what was asked.
    key_variable: OPENAI_API_KEY
    max_tokens: 1024
    timeout: 120.0
    retries: 2
    concurrency: 8
  tools: []
  tool_timeout: 30.0
algo:
  name: grpo
  envs: 1
  epochs: 1
  learning_rate: 0.0002
  learning_rate_schedule: linear
  max_grad_norm: 1.0
  temperature: 1.0
  cost_limits: {}
  rollout_steps: 1
  minibatches: 1
  gamma: 1.0
  clip: 0.2
  clip_high: null
  clip_schedule: constant
  entropy_bonus: 0.0
  gaussian_entropy: 1.0
  entropy_schedule: constant
  kl_penalty: 0.1
  kl_reference: first
  kl_estimator: exact
  team_spirit: 0.0
  illegal_penalty: 0.1
  groups: episode
  group_size: 4
  horizon: 4
  continuation: policy
  scale: batch
  baseline: mean
  credit: turn
  ratio: token
  average: sequence
  skip_cut_off: false
model:
  kind: language
  name: base
  lora:
    rank: 2
    alpha: 32.0
    targets:
    - q_proj
  share_parameters: true
  dtype: auto
  four_bit: false
  checkpointing: false
  pack_tokens: null
  cache_tokens: null
  history: 0
  decoding: constrained
  max_new_tokens: 3
  top_k: null
  top_p: 1.0
  reasoning: false
sampler: {}
callbacks: {}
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
  episodes: 2
  seed: 0
  every: 1000
  validation_episodes: 2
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
total_steps: 8
max_minutes: null
run_dir: text
init_from: null
