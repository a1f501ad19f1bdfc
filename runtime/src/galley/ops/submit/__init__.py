"""Sends a recipe to a cluster: through Ray's Jobs API, or as a RayJob or a Slurm script."""
