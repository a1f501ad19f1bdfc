"""A run: its folder, checkpoints, metrics and display, and the loop that drives an algorithm."""
