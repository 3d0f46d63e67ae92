# @package _global_
# GPT-2 replies with the budget as a JSON object.
defaults:
  - override /env: civic
  - override /algo: ppo
  - override /model: gpt2

total_steps: 1600
env:
  task: stabilize_economy
algo:
  envs: 4
  rollout_steps: 10
  minibatches: 5
  gamma: 0.9
  gae_lambda: 0.8
eval:
  episodes: 30
  every: 0
