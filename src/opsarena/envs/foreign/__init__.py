"""Other people's Gymnasium and PettingZoo environments, run as a batch."""
