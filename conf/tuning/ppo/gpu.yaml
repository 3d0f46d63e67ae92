envs: 32
