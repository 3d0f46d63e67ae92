gamma: 0.85
