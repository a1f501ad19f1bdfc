"""Trainers: they score samples and follow a given loss, and know no algorithm."""
