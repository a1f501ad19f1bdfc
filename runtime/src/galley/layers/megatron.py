"""What a family declares for the Megatron backend. Importing this imports megatron-core."""

from galley.trainer.megatron.fusions import Fusion
from galley.trainer.megatron.layers import MegatronLayers

__all__ = ["Fusion", "MegatronLayers"]
