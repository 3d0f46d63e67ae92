hidden: [64, 64]
activation: tanh
