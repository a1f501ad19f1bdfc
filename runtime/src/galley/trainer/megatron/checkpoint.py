"""Megatron's distributed checkpoint of masters and moments, which any layout can read."""

import queue
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.dist_checkpointing.utils import (
    add_prefix_for_sharding,
    extract_sharded_tensors_and_factories,
)

from galley.files import read_json, write_json
from galley.trainer.megatron.model import Stage
from galley.trainer.megatron.optimizer import ShardedOptimizer

MASTERS_PREFIX = "optimizer.state.param."
COUNT_FILE = "updates.json"


def save(folder: Path, stages: Sequence[Stage], optimizer: ShardedOptimizer) -> None:
    # Left alone, each rank spawns a manager process for this queue, which outlives the rank.
    filesystem_async._results_queue = queue.Queue()
    dist_checkpointing.save(_optimizer_state(stages, optimizer, loading=False), str(folder))
    if dist.get_rank() == 0:
        write_json(folder / COUNT_FILE, optimizer.updates)


def load(folder: Path, stages: Sequence[Stage], optimizer: ShardedOptimizer) -> None:
    """Avoids the optimizer's `load_state_dict`, which makes all parameters share one counter."""
    loaded = dist_checkpointing.load(_optimizer_state(stages, optimizer, loading=True), str(folder))
    optimizer.set_updates(None)
    for index, part in enumerate(optimizer.parts):
        part.load_parameter_state_from_fully_reshardable(loaded[str(index)])
    optimizer.set_updates(read_json(folder / COUNT_FILE))
    optimizer.publish_masters()


def load_weights(folder: Path, stages: Sequence[Stage]) -> None:
    state, _ = extract_sharded_tensors_and_factories(_model_state(stages))
    add_prefix_for_sharding(state, MASTERS_PREFIX)
    loaded = dist_checkpointing.load(state, str(folder))
    for index, stage in enumerate(stages):
        for name, parameter in stage.named_parameters():
            parameter.detach().copy_(loaded[str(index)][name])


def _model_state(stages: Sequence[Stage]) -> dict[str, Any]:
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    return {str(i): stage.sharded_state_dict(metadata=metadata) for i, stage in enumerate(stages)}


def _optimizer_state(
    stages: Sequence[Stage], optimizer: ShardedOptimizer, loading: bool
) -> dict[str, Any]:
    model = _model_state(stages)
    return {
        str(index): part.sharded_param_state_fully_reshardable(model, loading, metadata={})
        for index, part in enumerate(optimizer.parts)
    }
