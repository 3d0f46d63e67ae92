# The defaults of every kind of PPO, sb3-contrib's included.
envs: ${suit:{simulator:256, foreign:16, language:4, text:32}}
rollout_steps: ${suit:{simulator:32, pettingzoo:64, foreign:128, language:8, text:null}}
epochs: ${suit:{civic:4, simulator:2, pettingzoo:4, foreign:6, language:1}}
minibatches: ${suit:{simulator:8, pettingzoo:4, foreign:8, language:4, text:2}}
# A day in gov takes one to three steps, so any discount would favour ending it early.
gamma: ${suit:{cloud:0.93, civic:0.97, sensors:0.85, simulator:1.0, pettingzoo:0.9, foreign:0.99, text:1.0}}
gae_lambda: ${suit:{cloud:0.5, sensors:0.5, delegation:0.8, simulator:0.85, pettingzoo:0.7, foreign:0.95, language:0.8}}
learning_rate: ${suit:{simulator:2e-3, pettingzoo:2e-3, foreign:1e-3, language:2e-4}}
entropy_bonus: ${suit:{cloud:0.15, sensors:0.08, civic:0.003, simulator:0.03, pettingzoo:0.1, foreign:0.05, language:0.03, written:0.0, text:0.0}}
gaussian_entropy: ${suit:{simulator:1.0, foreign:0.1}}
entropy_schedule: ${suit:{cloud:constant, simulator:linear, foreign:linear}}
target_kl: ${suit:{simulator:0.05, foreign:0.05, language:0.2, text:null}}
kl_reference: first
