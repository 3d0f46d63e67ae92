# The defaults of every kind of PPO, sb3-contrib's included.
envs: ${suit:{simulator:256, foreign:16}}
rollout_steps: ${suit:{simulator:32, foreign:128}}
epochs: ${suit:{simulator:2, foreign:8}}
minibatches: 8
gamma: ${suit:{simulator:0.95, foreign:0.99}}
gae_lambda: ${suit:{simulator:0.8, foreign:0.95}}
learning_rate: ${suit:{simulator:2e-3, foreign:1e-3}}
entropy_bonus: ${suit:{simulator:0.03, foreign:0.01}}
entropy_schedule: linear
target_kl: 0.05
