"""Nightly drivers: run a recipe on its hardware, and judge its metrics."""
