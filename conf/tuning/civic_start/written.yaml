# The heuristic has no odds over tokens, so a model that writes its reply clones it.
stages:
  warm: [algo=sft, total_steps=640]
model:
  view: null
