"""Exports what a family declares for Megatron. This module imports megatron-core."""

from galley.trainer.megatron.fusions import Fusion
from galley.trainer.megatron.layers import MegatronLayers

__all__ = ["Fusion", "MegatronLayers"]
