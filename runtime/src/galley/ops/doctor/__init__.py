"""Checks whether this host can train, and says what to do if not."""
