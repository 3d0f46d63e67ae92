hidden: [64, 64]
