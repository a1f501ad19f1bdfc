"""Defines the packed batch format, and the attention and log-probabilities that read it."""
