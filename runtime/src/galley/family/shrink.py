"""Chooses the dimensions of a trimmed model. The head counts always stay."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from galley.errors import InputError
from galley.family.record import ModelFamily
from galley.family.tensors import Config, count_parameters, head_dim

TOLERANCE = 0.1
SMALLEST_VOCABULARY = 272  # the bytes and special tokens of the ChatML tokenizer
VOCABULARY_MULTIPLE = 16
FEWEST_LAYERS = 2


def shrink(
    family: ModelFamily, config: Config, *, layers: int | None, params: int | None
) -> dict[str, Any]:
    """A text config with `layers` layers, or as few as `params` needs; widths shrink last."""

    def size(candidate: Config) -> int:
        return count_parameters(family.tensors(candidate))

    full_depth = config["num_hidden_layers"]
    if layers is not None and layers > full_depth:
        raise InputError(f"Cannot keep {layers} layers of a model that has {full_depth}.")
    trimmed = _with_layers({**config, "head_dim": head_dim(config)}, layers or full_depth)
    if params is None:
        return trimmed
    if size(trimmed) < params * (1 - TOLERANCE):
        raise InputError(
            f"Cannot trim to {params:,} parameters: there are only {size(trimmed):,} to start from."
        )

    stages: list[Callable[[Config], Iterable[dict[str, Any]]]] = [
        lambda c: [_with_layers(c, n) for n in range(FEWEST_LAYERS, full_depth) if not layers],
        lambda c: [_scaled(family, c, 0.97**power) for power in range(1, 220)],
        lambda c: _with_narrower_ffn(family, c),
    ]
    for stage in stages:
        candidates = [(size(candidate), candidate) for candidate in (trimmed, *stage(trimmed))]
        count, nearest = min(candidates, key=lambda pair: abs(pair[0] - params))
        if abs(count - params) <= TOLERANCE * params:
            return nearest
        trimmed = min((pair for pair in candidates if pair[0] > params), key=lambda p: p[0])[1]
    raise InputError(
        f"Cannot trim to {params:,} parameters: with its real head counts, the nearest that this "
        f"model comes is {count:,}."
    )


def _with_layers(config: Config, layers: int) -> dict[str, Any]:
    trimmed = {**config, "num_hidden_layers": layers}
    if config.get("layer_types"):
        trimmed["layer_types"] = config["layer_types"][:layers]
    if "max_window_layers" in config:
        trimmed["max_window_layers"] = min(config["max_window_layers"], layers)
    return trimmed


def _scaled(family: ModelFamily, config: Config, scale: float) -> dict[str, Any]:
    scaled = dict(config)
    for key, multiple in family.trimming.widths.items():
        scaled[key] = min(config[key], math.ceil(config[key] * scale / multiple) * multiple)
    # The vocabulary falls faster than the widths, or a small model would be all embedding.
    vocabulary = int(config["vocab_size"] * scale**3) // VOCABULARY_MULTIPLE * VOCABULARY_MULTIPLE
    scaled["vocab_size"] = min(config["vocab_size"], max(vocabulary, SMALLEST_VOCABULARY))
    return scaled


def _with_narrower_ffn(family: ModelFamily, config: Config) -> list[dict[str, Any]]:
    key = family.trimming.ffn_width
    multiple = family.trimming.widths[key]
    return [{**config, key: width} for width in range(multiple, config[key], multiple)]
