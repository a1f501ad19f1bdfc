"""Turns prompts into scored episodes: agents play them against the sampler."""
