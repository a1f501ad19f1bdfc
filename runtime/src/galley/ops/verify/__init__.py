"""Checks a recipe before it runs, by comparison with transformers and by a rehearsal."""
