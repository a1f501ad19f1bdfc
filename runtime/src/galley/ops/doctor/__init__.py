"""`galley doctor`: whether this host can train, and what to do if not."""
