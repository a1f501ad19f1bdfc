"""One rank, inside the driver's process."""

import gc
from collections.abc import Iterator, Mapping
from typing import Any

from galley.cluster.group import Fleet
from galley.cluster.worker import Task, Worker
from galley.exhaustion import exhaustion
from galley.plan.placement import WorkerSpec
from galley.platform import Platform


class InProcessFleet(Fleet):
    slots = (WorkerSpec("rank", 0, 0, range(1)),)
    distributed = False

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self._worker = Worker(0, platform, platform.claim_device(0, 1), distributed=False)

    def run(self, phase: str, tasks: Mapping[WorkerSpec, Task]) -> Iterator[tuple[WorkerSpec, Any]]:
        ((slot, task),) = tasks.items()
        try:
            yield from ((slot, item) for item in task(self._worker))
        except Exception as error:
            if plain := exhaustion(phase, str(slot), f"{type(error).__name__}: {error}"):
                raise plain from error
            raise

    def close(self) -> None:
        self._worker.objects.clear()
        gc.collect()  # modules and their kernels refer to each other
        self.platform.release_memory()
