# @package _global_
# Free-text replies. This needs a GPU, and there is no result to expect yet.
defaults:
  - override /env: cloud
  - override /algo: grpo
  - override /model: llama3_8b

total_steps: 3000  # 200 iterations, each one episode of 15 steps
env:
  task: easy
model:
  decoding: free
  max_new_tokens: 60
algo:
  envs: 1
  rollout_steps: 15
  group_size: 8
  scale: batch
  clip: 0.2
  kl_penalty: 0.01
  entropy_bonus: 0.001
  entropy_schedule: constant
  temperature: 0.7
  learning_rate: 2e-5
