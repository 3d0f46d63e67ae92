"""Delegation with real specialists: a language model behind an OpenAI-compatible endpoint."""
