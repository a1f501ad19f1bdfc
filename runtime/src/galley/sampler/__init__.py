"""Samplers: servers that take token ids, and return tokens with their log-probabilities."""
