gamma: 0.97
