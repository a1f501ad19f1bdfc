"""Starts a run's worker processes, on this host or on a Ray cluster, and calls them."""
