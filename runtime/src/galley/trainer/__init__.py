"""Scores samples and trains on a given loss. Nothing here knows an algorithm."""
