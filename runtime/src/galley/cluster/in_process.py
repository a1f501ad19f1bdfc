"""One rank, inside the driver's process."""

import gc
from collections.abc import Iterator, Sequence
from typing import Any

from galley.cluster.group import Task, Worker, WorkerGroup
from galley.platform import Platform


class InProcessGroup(WorkerGroup):
    size = 1
    distributed = False

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self._worker = Worker(0, platform, platform.claim_device(0, 1), distributed=False)

    def run(self, phase: str, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        (task,) = tasks
        return ((0, item) for item in task(self._worker))

    def close(self) -> None:
        self._worker.residents.clear()
        gc.collect()  # modules and their kernels refer to each other
        self.platform.release_memory()
