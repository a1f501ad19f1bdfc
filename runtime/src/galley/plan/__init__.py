"""Checks of a recipe against its model that need no torch."""
