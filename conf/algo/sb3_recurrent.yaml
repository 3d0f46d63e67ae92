# @package _global_
defaults:
  - /schema/sb3_recurrent@algo
  - /shared/ppo@algo
  - _self_
  - override /model: lstm

algo:
  name: sb3_recurrent
