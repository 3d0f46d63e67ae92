"""A run: its config, its folder, and what happens around the algorithm."""
