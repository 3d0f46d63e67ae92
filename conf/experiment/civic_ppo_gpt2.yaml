# @package _global_
# GPT-2 replies with the budget as a JSON object. It does not reliably beat random; see docs/results.md.
defaults:
  - override /env: civic
  - override /algo: ppo
  - override /model: gpt2

total_steps: 1200
env:
  task: social_crisis
  curriculum:
    enabled: false
algo:
  envs: 8
  rollout_steps: 5
  minibatches: 5
  gamma: 0.3  # with so few episodes, later rewards add more noise than signal
  gae_lambda: 0.5
  value_weight: 0.05
  entropy_bonus: 0.01
eval:
  episodes: 30
  every: 0
