"""Runs a single rank inside the driver's process."""

import gc
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from galley.cluster.pool import Result, WorkerPool
from galley.cluster.worker import Task, Worker
from galley.errors import RunError
from galley.exhaustion import exhaustion
from galley.plan.placement import WorkerSpec
from galley.platform import Platform


class InProcessPool(WorkerPool):
    """Queues tasks, and runs them on the thread that waits for a result.

    They get no thread of their own, because the current device, the profiler and a debugger all
    belong to the caller's thread.
    """

    specs = (WorkerSpec("rank", 0, 0, range(1)),)
    distributed = False

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self._worker = Worker(0, platform, platform.claim_device(0, 1), distributed=False)
        self._queue: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def submit(self, phase: str, tasks: Mapping[WorkerSpec, Task]) -> Future[list[Any]]:
        future: Future[list[Any]] = Future()
        self._queue.put(partial(self._run, phase, list(tasks.values()), future))
        return future

    def as_completed(self, futures: Collection[Future[Result]]) -> Iterator[Future[Result]]:
        done: SimpleQueue[Future[Result]] = SimpleQueue()

        def wake(future: Future[Result]) -> None:
            done.put(future)
            self._queue.put(lambda: None)

        for future in futures:
            future.add_done_callback(wake)
        for _ in futures:
            while done.empty():
                self._queue.get()()
            yield done.get()

    def close(self) -> None:
        self._queue = SimpleQueue()
        self._worker.objects.clear()
        gc.collect()  # modules and their kernels refer to each other
        self.platform.release_memory()

    def _run(self, phase: str, tasks: list[Task], future: Future[list[Any]]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result([task(self._worker) for task in tasks])
        except Exception as error:
            plain = exhaustion(phase, str(self.specs[0]), f"{type(error).__name__}: {error}")
            if plain:
                plain.__cause__ = error
            future.set_exception(plain or error)
        except BaseException:  # Ctrl-C, which must not leave the sampler's loop waiting
            future.set_exception(RunError(f"The driver was interrupted during {phase}."))
            raise
