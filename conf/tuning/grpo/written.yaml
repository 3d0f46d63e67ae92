group_size: 8
# A bonus that keeps a short list of moves in play would teach a model that writes to ramble.
entropy_bonus: 0.0
