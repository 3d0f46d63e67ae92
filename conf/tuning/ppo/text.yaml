envs: 32
rollout_steps: null
minibatches: 2
gamma: 1.0
target_kl: null
