# @package _global_
defaults:
  - /schema/sb3@algo
  - /shared/ppo@algo
  - _self_
  - override /model: lstm

algo:
  name: sb3_recurrent
