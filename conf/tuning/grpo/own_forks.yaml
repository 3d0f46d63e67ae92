# Every step of every fork is then a prompt.
horizon: 4
futures: 1
