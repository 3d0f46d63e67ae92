envs: 32
gamma: 1.0
