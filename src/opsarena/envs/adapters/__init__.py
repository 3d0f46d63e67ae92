"""Other people's Gymnasium, PettingZoo and OpenEnv environments, run as a batch."""
