"""Policies: networks and language models, and their saved form."""
