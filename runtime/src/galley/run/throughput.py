"""How well a step used its devices."""

from functools import partial

import torch

from galley.algorithms.base import Job, Metrics
from galley.cluster.worker import Worker
from galley.plan.placement import Placement


class Throughput:
    def __init__(self, job: Job) -> None:
        self._job, placement = job, Placement.of(job.recipe)
        self._devices = job.recipe.cluster.devices
        self._sampler_devices = self._devices - placement.trainer_devices or self._devices
        dtype = job.workers.platform.compute_dtype(job.recipe.trainer.dtype)
        self._peak_flops = sum(job.workers.call("rating the devices", partial(_peak_flops, dtype)))

    def of_step(self, step: Metrics) -> Metrics:
        job = self._job
        metrics = {
            "speed/tokens_per_second_per_device": step["train/tokens"]
            / (step["time/step"] * self._devices),
            "memory/peak_gib": max(job.workers.call("measuring memory", Worker.peak_memory))
            / 2**30,
        }
        if "time/rollout" in step:
            sampling = (step["time/rollout"] - step["time/sync"]) * self._sampler_devices
            metrics["speed/sampled_per_second_per_device"] = step["train/sampled_tokens"] / sampling
        efforts = [trainer.take_flops() for trainer in job.trained.values()]
        if flops := sum(effort.flops for effort in efforts):
            rate = flops / sum(effort.seconds for effort in efforts)
            metrics["speed/tflops_per_device"] = rate / job.workers.size / 1e12
            metrics["speed/mfu"] = rate / self._peak_flops
        return metrics


def _peak_flops(dtype: torch.dtype, worker: Worker) -> float:
    return worker.platform.peak_flops(dtype, worker.device)
