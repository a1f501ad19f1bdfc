"""Worker groups: the ranks that a driver starts and calls."""
