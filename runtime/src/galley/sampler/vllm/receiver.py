"""vLLM's end of a weight sync: an engine for its weight-transfer API, in each of its workers.

The engines that come with vLLM differ from version to version, need vLLM inside the trainer's
processes, and do not report what they loaded. This one is the same on every platform.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.weight_transfer import WeightTransferEngineFactory, base
from vllm.model_executor.model_loader import reload
from vllm.utils.torch_utils import set_random_seed

from galley.errors import InputError
from galley.model.source import SourceModel
from galley.plan.adapter import Adapter
from galley.platform import Platform
from galley.weights.broadcast import BroadcastGroup, BroadcastPlan
from galley.weights.buckets import Bucket, Manifest, Named
from galley.weights.export import export_adapter

BACKEND = "galley"


@dataclass
class InitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    platform: Platform
    broadcast: BroadcastPlan | None


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    """Has the fields of a `Bucket`, in the class that vLLM asks for."""

    manifest: Manifest
    handles: Sequence[bytes]


class Receiver(base.WeightTransferEngine):  # type: ignore[misc]
    init_info_cls, update_info_cls = InitInfo, UpdateInfo

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self._platform, self._rank = init_info.platform, get_tensor_model_parallel_rank()
        self._device = next(self.model.parameters()).device
        plan = init_info.broadcast
        self._group = plan and BroadcastGroup(self._platform, plan, self._rank)
        self.received: list[str] = []
        self.loaded: set[str] = set()
        self.factors: dict[str, torch.Tensor] = {}

    def receive_weights(
        self,
        update_info: UpdateInfo,
        load_weights: Callable[[list[Named]], Iterable[str]] | None = None,  # from vLLM 0.23
    ) -> None:
        tensors = self.take(update_info)
        self.loaded.update((load_weights or self.model.load_weights)(tensors))
        self.received += [name for name, _ in tensors]

    def take(self, update_info: UpdateInfo | Bucket) -> list[Named]:
        """Gets a bucket's bytes from the trainer, and returns its tensors."""
        if self._group:
            buffer = torch.empty(update_info.manifest.size, dtype=torch.uint8, device=self._device)
            self._group.broadcast(buffer)
        else:  # a copy, since vLLM keeps a layer's tensors until the layer is whole
            handle = update_info.handles[self._rank]
            buffer = self._platform.open_shared(handle, self._device).clone()
        return update_info.manifest.unpack(buffer)

    # vLLM 0.23 does what these two do by itself, and does not call them.
    def start_weight_update(self) -> None:
        reload.start_reload(self.model)

    def finish_weight_update(self) -> None:
        reload.finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        self._group = None

    @staticmethod
    def trainer_send_weights(*_: Any) -> None:
        raise TypeError("Abstract in vLLM 0.23. Galley's trainers send with Sender.")


class Extension:
    """vLLM mixes this into its workers, and so imports this module in each."""

    weight_transfer_engine: Receiver
    model_runner: Any

    def galley_prepare(self, platform: Platform) -> str | None:
        """Adapts the worker. Returns a refusal as text, since vLLM's RPC drops an error's type."""
        try:
            platform.prepare_vllm_worker(self)
        except InputError as refusal:
            return str(refusal)
        return None

    def galley_seed(self, seed: int) -> None:
        """Seeds the generators that samples without a seed of their own draw from."""
        set_random_seed(seed % 2**32)  # numpy takes no more bits

    def galley_apply(self, function: str) -> None:
        resolve_name(function)(self.weight_transfer_engine.model)

    def galley_receipt(self) -> tuple[list[str], list[str]]:
        """Returns the tensors that came since the last call, and the parameters left unloaded."""
        engine = self.weight_transfer_engine
        names = (name for name, _ in engine.model.named_parameters())
        receipt = engine.received, [name for name in names if name not in engine.loaded]
        engine.received, engine.loaded = [], set()
        return receipt

    def galley_receive_factors(self, bucket: Bucket) -> None:
        """Collects a part of an adapter. vLLM's own update would discard the base weights."""
        engine = self.weight_transfer_engine
        tensors = engine.take(bucket)
        if get_tensor_model_parallel_rank() == 0:
            engine.factors |= {name: tensor.to("cpu", copy=True) for name, tensor in tensors}

    def galley_write_adapter(self, source: SourceModel, adapter: Adapter, folder: str) -> list[str]:
        """Writes the collected adapter for all the workers, or returns the tensors it lacks."""
        engine = self.weight_transfer_engine
        factors, engine.factors = engine.factors, {}
        if get_tensor_model_parallel_rank() != 0:
            return []
        if not (missing := sorted(adapter.tensors.keys() - factors.keys())):
            export_adapter(source, adapter, factors, Path(folder), {})
        return missing

    def galley_unmatched_modules(self, adapter_id: int) -> list[str]:
        """Returns the adapter's modules for which the model has no layer. vLLM ignores those."""
        manager = self.model_runner.lora_manager._adapter_manager
        return sorted(manager.get_adapter(adapter_id).loras.keys() - manager.modules.keys())


WeightTransferEngineFactory.register_engine(BACKEND, Receiver)
