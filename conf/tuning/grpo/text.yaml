credit: turn
gamma: 1.0
envs: 4
