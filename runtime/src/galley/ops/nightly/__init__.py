"""Runs recipes on their hardware from nightly drivers, and judges their metrics."""
