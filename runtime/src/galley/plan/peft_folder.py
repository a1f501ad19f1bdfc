"""Reads what a PEFT folder holds, and checks it against the model. It reads no tensor's values."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from galley.errors import InputError
from galley.family import Config, ModelFamily
from galley.family.weight_map import Piece
from galley.files import read_json
from galley.plan.adapter import (
    AdaptedWeight,
    Adapter,
    linear_weights,
    new_adapter,
    targeted_weights,
)
from galley.recipe import Recipe
from galley.recipe.model import Lora, Model
from galley.recipe.stored import run_id

logger = logging.getLogger(__name__)

CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
SHARED_A = {"experts_share_lora_A": "true"}
"""This metadata says that the matrices which an expert joins have copies of one A."""
# Each of these makes PEFT compute something other than W + scale x B @ A.
OTHER_METHODS = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "fan_in_fan_out"),
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora"),
    *("arrow_config", "kasa_config"),
)
# Others, such as PiSSA, also change the base weights.
PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class StoredForm:
    """Says under which modules a PEFT file holds one weight's A and B."""

    kind: Literal["matrix", "stack", "by expert"]
    """PEFT flattens a stack of experts into two matrices, or has two for each expert's matrix."""
    pieces: list[Piece]

    @property
    def modules(self) -> list[str]:
        return [piece.stored_name for piece in self.pieces]

    @property
    def parts(self) -> int:
        """The number of matrices that one expert has in this weight."""
        return sum(not piece.index or piece.index[0] == 0 for piece in self.pieces)

    def shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each of the file's tensors."""
        shapes: dict[str, tuple[int, ...]] = {}
        for piece in self.pieces:
            *experts, outputs, inputs = piece.shape
            inner = rank * math.prod(experts)
            a, b = factor_keys(piece.stored_name)
            shapes |= {a: (inner, inputs), b: (outputs, inner)}
        return shapes


def factor_keys(module: str) -> tuple[str, str]:
    return f"{PREFIX}{module}.lora_A.weight", f"{PREFIX}{module}.lora_B.weight"


def stored_forms(family: ModelFamily, name: str, shape: tuple[int, ...]) -> Iterator[StoredForm]:
    """Yields each way in which PEFT may store a weight's adapter."""
    for pieces in family.weights.forms(name, shape):
        modules = [Piece(p.stored_name.removesuffix(".weight"), p.shape, p.index) for p in pieces]
        owner = pieces[0].stored_name.rpartition(".")[0]
        if pieces[0].index:
            yield StoredForm("by expert", modules)
        elif len(shape) == 2:
            yield StoredForm("matrix", modules)
        else:  # PEFT wraps the module once for each stack, so the first is in its `base_layer`
            yield from (
                StoredForm("stack", [Piece(m, shape)]) for m in (owner, f"{owner}.base_layer")
            )


class PeftFolder:
    def __init__(self, folder: Path, family: ModelFamily) -> None:
        self.folder, self._family = folder, family
        if not (folder / CONFIG_FILE).is_file():
            advice = "For an adapter on the Hub, run 'hf download ID --local-dir FOLDER' first."
            if (folder / "adapter" / CONFIG_FILE).is_file():
                advice = f"Did you mean {folder / 'adapter'}?"
            raise InputError(f"lora.path: {folder} is not a folder with {CONFIG_FILE}. {advice}")
        self.config: dict[str, Any] = read_json(folder / CONFIG_FILE)
        if not isinstance(self.config, dict):
            raise InputError(f"lora.path: {folder / CONFIG_FILE} must hold a JSON object.")
        try:
            with safe_open(folder / TENSOR_FILE, "np") as file:
                self._shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
                self.shares_a = SHARED_A.items() <= (file.metadata() or {}).items()
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"lora.path: {folder / TENSOR_FILE} is missing or damaged: {error}. "
                "Galley reads no pickles, so have PEFT save a .bin file again as safetensors."
            ) from None

    def find(self, name: str, shape: tuple[int, ...]) -> tuple[StoredForm, int] | None:
        """Returns the form and the rank in which the file adapts this weight, if it does."""
        for form in stored_forms(self._family, name, shape):
            if first := self._shapes.get(factor_keys(form.modules[0])[0]):
                rank = first[0] // (shape[0] if form.kind == "stack" else 1)
                if rank and form.shapes(rank).items() <= self._shapes.items():
                    return form, rank
        return None

    def adapter(self, config: Config) -> Adapter:
        """Returns the adapter's table, and refuses a file that has anything else in it."""
        self._refuse_other_methods()
        weights, left = {}, set(self._shapes)
        for name, shape in linear_weights(self._family, config).items():
            if found := self.find(name, shape):
                form, rank = found
                left -= form.shapes(rank).keys()
                # As in PEFT, matrices with an A each become one of their summed rank.
                joined = rank * (1 if self.shares_a else form.parts)
                module = form.modules[0] if form.kind == "by expert" else name
                alpha = self._scale(module.removesuffix(".weight"), rank) * joined
                weights[name] = AdaptedWeight(name, shape, joined, alpha)
        if left or not weights:
            found_here = f"{min(left)} of shape {list(self._shapes[min(left)])}" if left else ""
            raise InputError(
                f"lora.path: {self.folder} holds {found_here or 'no tensors'}, which fits no "
                "linear module in the model's layers. It may be another model's adapter. The "
                "embedding, the head and a vision tower cannot have one."
            )
        return Adapter(weights, self.folder)

    def _scale(self, module: str, rank: int) -> float:
        patterns: Mapping[str, float] = self.config.get("alpha_pattern") or {}
        matching = (v for p, v in patterns.items() if re.fullmatch(rf"(.*\.)?({p})", module))
        alpha = next(matching, self.config.get("lora_alpha", 8))
        if not (isinstance(alpha, int | float) and alpha > 0):
            raise InputError(f"lora.path: {self.folder / CONFIG_FILE} has an alpha of {alpha!r}.")
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def _refuse_other_methods(self) -> None:
        config = self.config
        keys = [key for key in OTHER_METHODS if config.get(key)]
        keys += ["peft_type"] * (config.get("peft_type") != "LORA")
        keys += ["bias"] * (config.get("bias", "none") != "none")
        if str(config.get("init_lora_weights", True)).lower() not in PLAIN_INITS:
            keys.append("init_lora_weights")
        if keys:
            raise InputError(
                f"lora.path: {self.folder / CONFIG_FILE} has {keys[0]}={config.get(keys[0])!r}, "
                "and Galley trains plain LoRA only. Merge that adapter with PEFT, and name the "
                "result as model.path."
            )


def adapter_of(recipe: Recipe, family: ModelFamily, config: Config) -> Adapter | None:
    """Returns the table of the recipe's adapter for this text model, or None without LoRA."""
    settings = recipe.lora
    if settings.path is None:
        return new_adapter(settings, family, config, recipe.run.seed) if settings.rank else None
    folder = Path(settings.path)
    if run_id(folder.parent) and Path(recipe.model.path) == folder.parent / "model":
        raise InputError(
            f"{recipe.model.path} has its run's adapter merged in, so lora.path would apply it "
            "twice. Set model.path to the model that the run started from, or drop lora.path."
        )
    adapter = PeftFolder(folder, family).adapter(config)
    _refuse_other_keys(settings, adapter, family, config)
    return adapter


def warn_of_dropout(folder: Path) -> None:
    if dropout := read_json(folder / CONFIG_FILE).get("lora_dropout"):
        logger.warning(
            "The adapter in %s has lora_dropout=%s. Galley trains without dropout, which would "
            "make the trainer's policy differ from the sampler's.",
            folder,
            dropout,
        )


def warn_of_other_base(folder: Path, model: Model, model_folder: Path) -> None:
    """Warns if the adapter names another base model, which may still be a copy of this one."""
    base = read_json(folder / CONFIG_FILE).get("base_model_name_or_path")
    if not base or (base == model.path and not model.trim):
        return
    if Path(str(base)).resolve() != model_folder.resolve():
        logger.warning(
            "The adapter in %s was made for %s, and this run's model is %s. Make sure that they "
            "are the same weights, and that the adapter is not already merged into them.",
            folder,
            base,
            model.describe(),
        )


def _refuse_other_keys(
    settings: Lora, adapter: Adapter, family: ModelFamily, config: Config
) -> None:
    targets = targeted_weights(settings, family, linear_weights(family, config))
    kinds = sorted({weight.kind for weight in adapter.weights.values()})
    comparisons = {
        "rank": (settings.rank == adapter.rank, adapter.rank),
        "alpha": (math.isclose(settings.alpha or 0, adapter.alpha), f"{adapter.alpha:g}"),
        "targets": (targets == list(adapter.weights), ", ".join(kinds)),
    }
    for key, (agrees, theirs) in comparisons.items():
        if getattr(settings, key) and not agrees:
            raise InputError(
                f"lora.{key}={getattr(settings, key)} differs from that of the adapter in "
                f"{adapter.folder}, which comes to {theirs}. Leave the key out, or set it to null."
            )
