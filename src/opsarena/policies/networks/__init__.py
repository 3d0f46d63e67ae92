"""Small networks as policies."""
