"""Moves weights out of a trainer: to checkpoint files, to an export, or to a sampler."""
