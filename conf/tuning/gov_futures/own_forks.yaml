futures: 1  # every step of every fork is then a prompt
