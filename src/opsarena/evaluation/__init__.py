"""Paired episodes and their statistics."""
