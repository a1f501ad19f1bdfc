"""Measures how well a step used its devices: tokens a second, idle time, MFU and memory."""

from functools import partial

import torch

from galley.cluster.worker import Worker
from galley.plan.placement import Placement
from galley.run.resources import Resources
from galley.run.step_log import Metrics
from galley.sampler.base import Work


class Throughput:
    def __init__(self, resources: Resources) -> None:
        recipe, workers = resources.inputs.recipe, resources.workers
        self._workers, self._trainers = workers, resources.trained.values()
        self._sampler = resources.rollouts.sampler if resources.rollouts else None
        self._is_asynchronous, placement = recipe.rollout.max_staleness > 0, Placement.of(recipe)
        self._counted = self._sampler.work if self._sampler else Work(0, 0)
        self._devices = recipe.cluster.devices
        self._sampler_devices = self._devices - placement.trainer_devices or self._devices
        dtype = workers.platform.compute_dtype(recipe.trainer.dtype)
        self._peak_flops = sum(workers.call("rating the devices", partial(_peak_flops, dtype)))

    def begin_step(self) -> None:
        self._busy_before = self._sampler.work.busy_seconds if self._sampler else 0.0

    def of_step(self, step: Metrics) -> Metrics:
        workers = self._workers
        metrics = {
            "speed/tokens_per_second_per_device": step["train/tokens"]
            / (step["time/step"] * self._devices),
            "memory/peak_gib": max(workers.call("measuring memory", Worker.peak_memory)) / 2**30,
        }
        if self._sampler and "time/rollout" in step:
            metrics |= self._of_sampler(step, self._sampler.work)
        counters = [trainer.take_flops() for trainer in self._trainers]
        if flops := sum(counter.flops for counter in counters):
            rate = flops / sum(counter.seconds for counter in counters)
            metrics["speed/tflops_per_device"] = rate / workers.size / 1e12
            metrics["speed/mfu"] = rate / self._peak_flops
        return metrics

    def _of_sampler(self, step: Metrics, work: Work) -> Metrics:
        busy = work.busy_seconds - self._busy_before
        metrics = {"time/sampler_idle": max(step["time/step"] - busy, 0)}
        tokens, seconds = step["train/sampled_tokens"], step["time/trainer_idle"]
        if self._is_asynchronous:  # the step trains other tokens than are drawn during it
            # Tokens are reported at an answer's end or at a sync, which may be a validation's.
            before, self._counted = self._counted, work
            tokens, seconds = work.tokens - before.tokens, work.busy_seconds - before.busy_seconds
        if seconds:
            rate = tokens / (seconds * self._sampler_devices)
            metrics["speed/sampled_per_second_per_device"] = rate
        return metrics


def _peak_flops(dtype: torch.dtype, worker: Worker) -> float:
    return worker.platform.peak_flops(dtype, worker.device)
