"""Exports what a family declares for Megatron. Importing this imports megatron-core."""

from galley.trainer.megatron.fusions import Fusion
from galley.trainer.megatron.layers import MegatronLayers

__all__ = ["Fusion", "MegatronLayers"]
