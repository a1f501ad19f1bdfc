"""Runs a transformers model on one packed row of tokens, with a Mixer in place of attention."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from galley.errors import InputError
from galley.family import expert_count
from galley.model.fused import use_fused_kernels
from galley.model.lora import add_adapter, factor_parameter
from galley.model.source import SourceModel
from galley.packing.mixer import Mixer
from galley.plan.adapter import Adapter
from galley.platform import Platform

ATTENTION = "galley"


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    if kwargs.get("sliding_window") is not None:
        raise InputError("The model uses sliding-window attention, which Galley does not support.")
    mixer: Mixer = kwargs["mixer"]
    query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))
    return mixer.attend(module.layer_idx, query, key, value, kwargs["scaling"])[None], None


def _linear(platform: Platform, module: nn.Linear, rows: Tensor) -> Tensor:
    return platform.linear(rows, module.weight)


def _contiguous_linear(platform: Platform, module: nn.Linear, rows: Tensor) -> Tensor:
    """Returns a contiguous projection, since a family's layers may take any view of it."""
    return _linear(platform, module, rows).contiguous()


class MixerTap:
    """Captures the mixer of a layer's current call, for submodules that are not passed it."""

    mixer: Mixer

    def __init__(self, layer: nn.Module, find: Callable[[dict[str, Any]], Mixer]) -> None:
        self._find = find
        layer.register_forward_pre_hook(self._capture, with_kwargs=True)

    def _capture(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.mixer = self._find(kwargs)


def _family_forward(
    forward: Callable[..., Tensor],
    module: nn.Module,
    tap: MixerTap,
    layer: int,
    hidden_states: Tensor,
    **unused: Any,
) -> Tensor:
    return forward(module, hidden_states[0], tap.mixer, layer)[None]


class CausalModel(nn.Module):
    """Wraps a transformers model on the meta device. `materialize` allocates it after sharding."""

    def __init__(
        self,
        source: SourceModel,
        platform: Platform,
        dtype: torch.dtype,
        adapter: Adapter | None = None,
    ) -> None:
        """Builds float32 parameters, and picks the kernels for computing in `dtype`."""
        super().__init__()
        self.source, self.has_experts = source, bool(expert_count(source.text_config))
        AttentionInterface.register(ATTENTION, _attention)
        config = AutoConfig.from_pretrained(
            source.folder, trust_remote_code=False
        ).get_text_config()
        config.tie_word_embeddings = source.text_config.get("tie_word_embeddings", False)
        with torch.device("meta"):
            whole = AutoModelForCausalLM.from_config(
                config, attn_implementation=ATTENTION, dtype=torch.float32
            )
        self.model: Any = whole.model
        self.lm_head: Any = None if config.tie_word_embeddings else whole.lm_head
        if source.predicts_values:
            self.lm_head = nn.Linear(config.hidden_size, 1, bias=False, device="meta")
        self.family_modules = {
            part
            for module in self.modules()
            if type(module).__name__ in source.family.layers
            for part in module.modules()
        }
        for module in self.modules():
            if isinstance(module, nn.Linear) and module.bias is None:
                project = _contiguous_linear if module in self.family_modules else _linear
                module.forward = partial(project, platform, module)
        family_blocks = []
        for index, layer in enumerate(self.model.layers):
            for module in layer.children():
                if name := source.family.layers.get(type(module).__name__):
                    family_blocks.append(module)
                    tap = MixerTap(layer, itemgetter("mixer"))
                    module.forward = partial(
                        _family_forward, resolve_name(name), module, tap, index
                    )
        if unknown := sorted(dict(self.named_parameters()).keys() - source.tensors.keys()):
            raise InputError(
                f"The config in {source.folder} asks for {unknown[0]}, which the family "
                f"{source.family.name} does not support."
            )
        use_fused_kernels(self, source, platform, dtype)
        self._factor_names: dict[str, str] = {}
        if adapter:
            add_adapter(self, adapter, family_blocks)
            self._factor_names = {factor_parameter(w, n): n for n, w in adapter.weight_of.items()}

    def tensors(self) -> dict[str, nn.Parameter]:
        """Returns the parameters under the names that the model's and the adapter's tables use."""
        return {self._factor_names.get(name, name): p for name, p in self.named_parameters()}

    def cast_parameters(self, dtype: torch.dtype, *, frozen_only: bool = False) -> None:
        """Casts the parameters only. `to` would also round the rotary frequencies."""
        for parameter in self.parameters():
            if not (frozen_only and parameter.requires_grad):
                parameter.data = parameter.data.to(dtype)

    def materialize(self, device: torch.device, *, parameters_on_host: bool = False) -> None:
        self.to_empty(device="cpu" if parameters_on_host else device)
        self.rotary_embedding(device)

    def rotary_embedding(self, device: torch.device) -> nn.Module:
        """Returns the rotary module with its frequencies computed, since checkpoints lack them."""
        rotary: nn.Module = self.model.rotary_emb.to_empty(device=device)
        self.model._init_weights(rotary)
        return rotary

    def recompute_layers(self) -> None:
        for layer in self.model.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    @property
    def head_weight(self) -> Tensor:
        weight: Tensor = (self.lm_head or self.model.embed_tokens).weight
        return weight

    def forward(self, tokens: Tensor, positions: Tensor, mixer: Mixer) -> Tensor:
        """Returns the final hidden state of each token."""
        output = self.model(
            tokens[None], position_ids=positions[None], use_cache=False, mixer=mixer
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden
