"""Samplers: token ids in, trajectories out."""
