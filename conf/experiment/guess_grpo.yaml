# @package _global_
# TextArena: find a number in three guesses, told each time whether it is higher or lower.
defaults:
  - override /env: textarena
  - override /algo: grpo
  - override /model: smollm2_135m

total_steps: 1800
env:
  id: GuessTheNumber-v0
  kwargs: {max_number: 9, max_turns: 2}  # the game allows one guess more than this
  reply:
    choices: [1, 2, 3, 4, 5, 6, 7, 8, 9]
algo:
  envs: 8
  group_size: 4
  entropy_bonus: 0.2
  entropy_schedule: linear
eval:
  episodes: 200
  every: 0
