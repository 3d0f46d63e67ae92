"""What several test files need: toy environments, tiny models, and ways to start a run."""
