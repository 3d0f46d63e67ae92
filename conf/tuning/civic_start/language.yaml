stages:
  warm: [algo=distil, algo.envs=4, algo.stagger=true, total_steps=640]
init_from: warm
