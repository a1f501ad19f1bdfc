"""Checks a recipe against its model and its devices. Nothing here imports torch."""
