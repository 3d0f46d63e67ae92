stages:
  warm: [algo=distil, algo.envs=4, algo.stagger=true, total_steps=640]
init_from: warm
model:
  view: terse  # from `words`, with its replies in JSON, GPT-2 learns too slowly for a CPU
