"""Traces of every trainer rank, for the steps in `run.profile`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from galley.cluster.group import Remote, WorkerGroup
from galley.cluster.worker import Worker


class _Trace:
    def __init__(self, folder: Path, worker: Worker) -> None:
        self._recording = ExitStack()
        self._recording.enter_context(worker.platform.tracing(folder, f"rank-{worker.rank:05d}"))

    def write(self) -> None:
        self._recording.close()


@contextmanager
def traced(workers: WorkerGroup, folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    traces = Remote(workers, "profiler", partial(_Trace, folder.resolve()))
    try:
        yield
    except BaseException:
        if not workers.distributed:  # the profiler would go on in the caller's own process
            with suppress(Exception):
                traces.call(_Trace.write)
        raise
    traces.call(_Trace.write)
