gamma: 0.93
