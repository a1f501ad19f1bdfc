"""Chooses the dimensions of a trimmed model. The layer pattern and head counts always stay."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from galley.errors import InputError
from galley.family.record import ModelFamily
from galley.family.tensors import EXPERT_KEYS, Config, count_parameters, expert_count, head_dim

TOLERANCE = 0.1
SMALLEST_VOCABULARY = 272  # the bytes and special tokens of the ChatML tokenizer
VOCABULARY_MULTIPLE = 16
FEWEST_LAYERS = 2


def shrink(
    family: ModelFamily,
    config: Config,
    *,
    layers: int | None,
    params: int | None,
    stages: int = 1,
    ep: int = 1,
) -> dict[str, Any]:
    """A text config of `params` parameters: fewer layers first, then experts, then widths.

    Its layers divide among `stages` pipeline stages, and its experts among `ep` ranks.
    """

    def size(candidate: Config) -> int:
        return count_parameters(family.tensors(candidate))

    depths = _depths(config, layers, stages)
    trimmed = _with_layers({**config, "head_dim": head_dim(config)}, depths[-1])
    if params is None:
        return trimmed
    if size(trimmed) < params * (1 - TOLERANCE):
        raise InputError(
            f"Cannot trim to {params:,} parameters: there are only {size(trimmed):,} to start from."
        )

    cuts: list[Callable[[Config], Iterable[dict[str, Any]]]] = [
        lambda c: [_with_layers(c, depth) for depth in depths],
        lambda c: _with_fewer_experts(c, ep),
        lambda c: [_scaled(family, c, 0.97**power) for power in range(1, 220)],
        lambda c: _with_narrower_ffn(family, c),
    ]
    for cut in cuts:
        candidates = [(size(candidate), candidate) for candidate in (trimmed, *cut(trimmed))]
        count, nearest = min(candidates, key=lambda pair: abs(pair[0] - params))
        if abs(count - params) <= TOLERANCE * params:
            return nearest
        trimmed = min((pair for pair in candidates if pair[0] > params), key=lambda p: p[0])[1]
    raise InputError(
        f"Cannot trim to {params:,} parameters: with its real head counts, the nearest that this "
        f"model comes is {count:,}."
    )


def _depths(config: Config, layers: int | None, stages: int) -> list[int]:
    """The layer counts to choose from, smallest first."""
    full, period = config["num_hidden_layers"], _layer_period(config)
    if layers is None:
        step = math.lcm(period, stages)
        return [n for n in range(step, full, step) if n >= FEWEST_LAYERS] + [full]
    if layers > full:
        raise InputError(f"Cannot keep {layers} layers of a model that has {full}.")
    if layers % period:
        raise InputError(
            f"Cannot keep {layers} layers: this model's pattern of layers repeats every {period}, "
            f"so take a multiple of {period}."
        )
    if layers < stages:
        raise InputError(f"Cannot keep {layers} layers: {stages} pipeline stages need one each.")
    return [layers]


def _layer_period(config: Config) -> int:
    if kinds := config.get("layer_types"):
        return next(n for n in range(1, len(kinds) + 1) if kinds[n:] == kinds[:-n])
    return int(config.get("full_attention_interval", 1))


def _with_layers(config: Config, layers: int) -> dict[str, Any]:
    trimmed = {**config, "num_hidden_layers": layers}
    if config.get("layer_types"):
        trimmed["layer_types"] = config["layer_types"][:layers]
    if "max_window_layers" in config:
        trimmed["max_window_layers"] = min(config["max_window_layers"], layers)
    return trimmed


def _with_fewer_experts(config: Config, ep: int) -> list[dict[str, Any]]:
    """Twice as many as a token chooses always stay, so that routing is still a choice."""
    if not expert_count(config):
        return []
    step = math.lcm(ep, 2 * config["num_experts_per_tok"])
    keys = [key for key in EXPERT_KEYS if key in config]
    return [{**config, **dict.fromkeys(keys, n)} for n in range(step, expert_count(config), step)]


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
