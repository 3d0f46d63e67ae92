envs: 64
