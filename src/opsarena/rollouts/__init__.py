"""Playing to learn: the episodes of training, their rollouts and their groups."""
