stages:
  warm: [algo=distil, algo.envs=4, algo.stagger=true, algo.learning_rate=1e-3, total_steps=1400]
init_from: warm
model:
  view: terse  # from `words`, with its replies in JSON, GPT-2 learns too slowly for a CPU
