hidden: [256]
