group_size: all
