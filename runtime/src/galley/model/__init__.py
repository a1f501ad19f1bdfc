"""Finds, reads, trims and runs Hugging Face models."""
