# @package _global_
# reasoning-gym: name the relationship between two people of a small family.
defaults:
  - override /env: reasoning_gym
  - override /algo: grpo
  - override /model: smollm2_135m

total_steps: 1920
env:
  id: family_relationships
  kwargs: {min_family_size: 3, max_family_size: 4}
  reply:
    choices: [mother, father, sister, brother, daughter, son, wife, husband, mother-in-law, father-in-law]
algo:
  entropy_bonus: 0.2
  entropy_schedule: linear
eval:
  episodes: 150
  every: 0
