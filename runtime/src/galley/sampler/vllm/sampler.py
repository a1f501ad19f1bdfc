"""The driver's side of the vLLM sampler. Of the weights, it sees only names and checksums."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from galley.cluster.group import RemoteObject, WorkerGroup
from galley.cluster.worker import Task, Worker
from galley.family import Quirk
from galley.family.tensors import context_length
from galley.plan.fit import Fit
from galley.plan.memory import SYNC_BUCKET_BYTES
from galley.plan.placement import WorkerSpec
from galley.recipe import Recipe
from galley.sampler.base import Request, Sampler, SamplingParams, Trajectory, orders_for
from galley.sampler.vllm.replica import Parcel, Replica
from galley.sampler.vllm.sender import Sender
from galley.trainer.trainer import Trainer

# vLLM lays a vision tower out even to skip it, and would have its heads divide by TP.
TEXT_ONLY = {"language_model_only": True, "mm_encoder_tp_mode": "data"}


class VllmSampler(Sampler):
    def __init__(
        self, workers: WorkerGroup, policy: Trainer, recipe: Recipe, quirks: Sequence[Quirk] = ()
    ) -> None:
        self.takes_turns = recipe.rollout.placement == "colocated"
        self._pool, self._tp, source = workers.pool, recipe.rollout.tp, policy.spec.source
        self._names = [p.stored_name for name in source.tensors for p in source.pieces(name)]
        self._version: int | None = None
        group = WorkerGroup(workers.pool, "replica")
        device = workers.call("measuring memory", Worker.describe_device)[0].shared_by(recipe)
        fit = Fit(recipe, source.family, source.text_config, device)
        arguments: dict[str, Any] = {"max_num_seqs": fit.sampler.max_num_seqs}
        arguments |= {name: v for quirk in quirks for name, v in quirk.vllm_arguments.items()}
        arguments |= _engine_arguments(recipe, policy) | workers.platform.vllm_arguments()
        start = partial(Replica, arguments, quirks, recipe.rollout.per_sample_seeds)
        self._replicas = RemoteObject(group, "sampler", start)
        self._senders = RemoteObject(workers, "sync", partial(Sender, policy.role))
        if self.takes_turns:
            self._replicas.call(Replica.connect, None)
        else:
            members = 1 + group.size * self._tp
            self._together(
                self._senders.tasks(Sender.connect, [members])
                | self._replicas.tasks(Replica.connect, [members] * group.size)
            )
        self.sleep()

    def generate(
        self, requests: Sequence[Request], sampling: SamplingParams
    ) -> Iterator[Trajectory]:
        assert self._version is not None, "vLLM starts without weights"
        orders = orders_for(self._replicas.workers.size, requests, sampling, self._version)
        return self._replicas.scatter(Replica.generate, orders)

    def load_weights(self, version: int) -> None:
        if version == self._version:
            return
        self._replicas.call(Replica.begin_sync)
        self._senders.call(Sender.begin, SYNC_BUCKET_BYTES)
        while manifest := (filled := self._senders.call(Sender.fill, self.takes_turns))[0][0]:
            handles = [handle for _, handle in filled if handle]  # rank n is on device n
            parcels = [
                Parcel(manifest, handles[number * self._tp :][: self._tp])
                for number in range(self._replicas.workers.size)
            ]
            sending = self._senders.tasks(Sender.broadcast, [] if self.takes_turns else [None])
            self._together(sending | self._replicas.tasks(Replica.receive, parcels))
        self._replicas.call(Replica.finish_sync, self._names)
        self._version = version

    def sleep(self) -> None:
        if self.takes_turns:
            self._replicas.call(Replica.sleep)
            self._version = None

    def wake_weights(self) -> None:
        if self.takes_turns:
            self._replicas.call(Replica.wake, "weights")

    def wake_cache(self) -> None:
        if self.takes_turns:
            self._replicas.call(Replica.wake, "kv_cache")

    def _together(self, tasks: Mapping[WorkerSpec, Task]) -> None:
        deque(self._pool.run("the weight sync", tasks), maxlen=0)


def _engine_arguments(recipe: Recipe, policy: Trainer) -> dict[str, Any]:
    rollout, source = recipe.rollout, policy.spec.source
    arguments: dict[str, Any] = {
        "model": str(source.folder),
        "load_format": "dummy",  # the first sync fills it
        "dtype": str(policy.dtype).removeprefix("torch."),
        "tensor_parallel_size": rollout.tp,
        "distributed_executor_backend": "mp" if rollout.tp > 1 else "uni",
        "gpu_memory_utilization": rollout.memory_fraction,
        "enforce_eager": rollout.eager,
        "enable_sleep_mode": rollout.placement == "colocated",
        "max_model_len": recipe.data.max_prompt_tokens + rollout.max_new_tokens,
        "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
        "generation_config": "vllm",  # not the checkpoint's own sampling settings
        "skip_tokenizer_init": True,
        **(TEXT_ONLY if "vision_config" in source.config else {}),
        **rollout.vllm_arguments,
    }
    # vLLM 0.35 takes max_position_embeddings as the limit, and does not scale it by YaRN's factor.
    positions, config = context_length(source.text_config), source.text_config
    if positions > config.get("max_position_embeddings", positions):
        longer: dict[str, Any] = {"max_position_embeddings": positions}
        longer = {"text_config": longer} if "text_config" in source.config else longer
        arguments["hf_overrides"] = longer | arguments.get("hf_overrides", {})
    return arguments
