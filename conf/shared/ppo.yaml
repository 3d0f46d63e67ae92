# The defaults of every kind of PPO, sb3-contrib's included.
envs: ${suit:{simulator:256, foreign:16, language:4}}
rollout_steps: ${suit:{simulator:32, foreign:128, language:8}}
epochs: ${suit:{simulator:2, foreign:8, language:1}}
minibatches: ${suit:{simulator:8, foreign:8, language:4}}
gamma: ${suit:{simulator:0.93, foreign:0.99, language:0.9}}
gae_lambda: ${suit:{simulator:0.5, foreign:0.95, language:0.8}}
learning_rate: ${suit:{simulator:2e-3, foreign:1e-3, language:2e-4}}
entropy_bonus: ${suit:{simulator:0.15, foreign:0.01, language:0.03}}
entropy_schedule: ${suit:{simulator:constant, foreign:linear, language:linear}}
target_kl: ${suit:{simulator:0.05, foreign:0.05, language:0.2}}
