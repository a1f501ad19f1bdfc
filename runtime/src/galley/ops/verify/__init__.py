"""Proving a recipe before it runs: against transformers, and in rehearsal."""
