"""Reads rows of data, and turns them into prompts of token ids."""
