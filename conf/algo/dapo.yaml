# @package _global_
# DAPO's loss: every token counts alike, ratios may rise further than they may fall, and replies that were cut off are
# left out.
defaults:
  - grpo
  - _self_

algo:
  average: token
  scale: group
  clip_high: 0.28
  skip_cut_off: true
