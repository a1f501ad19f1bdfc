"""Exports what a family's own layers are written against. Importing this imports torch."""

from galley.packing.mixer import Mixer

__all__ = ["Mixer"]
