"""Advantages and losses as pure functions, and one short loop for each algorithm."""
