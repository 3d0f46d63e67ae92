"""Environments behind one batch interface: the simulators, and adapters for foreign APIs."""
