"""The five simulators, and the base for your own."""
