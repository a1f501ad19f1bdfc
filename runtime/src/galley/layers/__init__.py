"""Exports the interface that a family's own layers call. This module imports torch."""

from galley.packing.mixer import Mixer

__all__ = ["Mixer"]
