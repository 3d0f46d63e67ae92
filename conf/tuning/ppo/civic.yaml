epochs: 4
gamma: 0.97
entropy_bonus: 0.003
