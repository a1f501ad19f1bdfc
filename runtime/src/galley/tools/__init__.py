"""Runs the tools that an agent calls."""
