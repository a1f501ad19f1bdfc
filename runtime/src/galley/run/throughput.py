"""Measures how well a step used its devices: tokens a second, MFU and peak memory."""

from collections.abc import Collection
from functools import partial

import torch

from galley.cluster.group import WorkerGroup
from galley.cluster.worker import Worker
from galley.plan.placement import Placement
from galley.recipe import Recipe
from galley.run.step_log import Metrics
from galley.trainer.trainer import Trainer


class Throughput:
    def __init__(self, recipe: Recipe, workers: WorkerGroup, trainers: Collection[Trainer]) -> None:
        self._workers, self._trainers, placement = workers, trainers, Placement.of(recipe)
        self._devices = recipe.cluster.devices
        self._sampler_devices = self._devices - placement.trainer_devices or self._devices
        dtype = workers.platform.compute_dtype(recipe.trainer.dtype)
        self._peak_flops = sum(workers.call("rating the devices", partial(_peak_flops, dtype)))

    def of_step(self, step: Metrics) -> Metrics:
        workers = self._workers
        metrics = {
            "speed/tokens_per_second_per_device": step["train/tokens"]
            / (step["time/step"] * self._devices),
            "memory/peak_gib": max(workers.call("measuring memory", Worker.peak_memory)) / 2**30,
        }
        if "time/rollout" in step:
            sampling = (step["time/rollout"] - step["time/sync"]) * self._sampler_devices
            metrics["speed/sampled_per_second_per_device"] = step["train/sampled_tokens"] / sampling
        counters = [trainer.take_flops() for trainer in self._trainers]
        if flops := sum(counter.flops for counter in counters):
            rate = flops / sum(counter.seconds for counter in counters)
            metrics["speed/tflops_per_device"] = rate / workers.size / 1e12
            metrics["speed/mfu"] = rate / self._peak_flops
        return metrics


def _peak_flops(dtype: torch.dtype, worker: Worker) -> float:
    return worker.platform.peak_flops(dtype, worker.device)
