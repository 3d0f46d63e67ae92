# @package _global_
# GPT-2 is distilled from the heuristic, and PPO goes on from there. From scratch, PPO needs far more prompts.
defaults:
  - _self_
  - /tuning/civic_start@_global_: null  # the warm start
  - override /env: civic
  - override /algo: ppo
  - override /model: gpt2

env:
  task: social_crisis
  curriculum:
    enabled: false
total_steps: 240
algo:
  envs: 8
  rollout_steps: 5
  minibatches: 2
  gamma: 0.9
  gae_lambda: 0.8
  value_weight: 0.05
  learning_rate: 1e-5
  entropy_bonus: 0.0
  kl_penalty: 1.0
eval:
  episodes: 30
  every: 0
