"""The record that a model family's package exports."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from galley.family.quirk import Quirk
from galley.family.renderer import Renderer
from galley.family.tensors import Config, TensorSpec
from galley.family.weight_map import WeightMap


@dataclass(frozen=True, kw_only=True)
class Trimming:
    """Which keys of the text config shrink."""

    widths: Mapping[str, int]
    """Each width's key, with the number that it stays a multiple of."""
    ffn_width: str = "intermediate_size"
    """The width that is adjusted last, to meet a parameter budget."""
    finish: Callable[[Config], dict[str, Any]] = dict
    """Brings the rest of a whole, trimmed config into line with its new widths."""


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """Everything that the runtime knows about one architecture."""

    name: str
    architectures: tuple[str, ...]
    """The values of `architectures` in config.json that this family serves."""
    published: Mapping[str, Config] = field(default_factory=dict)
    """The config.json of each published model, by Hub id, for work without a network."""
    tensors: Callable[[Config], dict[str, TensorSpec]]
    """The trained tensors of a text config, under the names of transformers' causal model."""
    untrained_tensors: Callable[[Config], dict[str, TensorSpec]] = lambda config: {}
    """What else transformers expects of a whole config, such as a vision tower, by stored name."""
    layers: Mapping[str, str] = field(default_factory=dict)
    """transformers' module classes that mix tokens or route them, other than plain attention.

    Each name has a `module:function` that takes the place of its forward pass, and is called with
    the module, hidden states of [tokens, hidden], a `galley.layers.Mixer` and the layer's number.
    """
    megatron: str | None = None
    """`module:function`, from a text config to `galley.layers.megatron.MegatronLayers`."""
    weights: WeightMap = field(default_factory=WeightMap)
    renderer: Renderer = field(default_factory=Renderer)
    """How the family writes its turns. The default suits templates in the style of ChatML."""
    stop_tokens: tuple[str, ...] = ()
    """Tokens that end an answer, besides those that the checkpoint's own files name."""
    quirks: tuple[Quirk, ...] = ()
    trimming: Trimming
    recipes: Path
    default_recipes: tuple[str, ...]
    """What `train` runs when no recipe is named, most wanted first."""
