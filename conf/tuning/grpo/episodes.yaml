group_size: 8  # a group of episodes cannot be every action
futures: 1
