"""Defines what a model family declares. Importing this package does not import torch."""

from galley.family.quirk import Quirk
from galley.family.record import ModelFamily, Trimming
from galley.family.renderer import Renderer
from galley.family.tensors import Config, TensorSpec, decoder_tensors, expert_count
from galley.family.weight_map import WeightMap

__all__ = [
    "Config",
    "ModelFamily",
    "Quirk",
    "Renderer",
    "TensorSpec",
    "Trimming",
    "WeightMap",
    "decoder_tensors",
    "expert_count",
]
