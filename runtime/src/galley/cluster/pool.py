"""The interface of a launcher: it holds a run's workers, and every call returns a future."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed
from typing import Any, TypeVar

from galley.cluster.worker import Task
from galley.plan.placement import WorkerSpec
from galley.platform import Platform

Result = TypeVar("Result")


class WorkerPool(ABC):
    """All the workers of a run: the trainer's ranks and the sampler replicas."""

    platform: Platform
    specs: Sequence[WorkerSpec]
    distributed: bool
    """True if torch.distributed joins the ranks."""

    @abstractmethod
    def submit(self, phase: str, tasks: Mapping[WorkerSpec, Task]) -> Future[list[Any]]:
        """Starts a task on each of these workers. The future holds their results, in that order.

        Any thread may submit. A worker runs its tasks one at a time, in the order of submission.
        `phase` names the work in an error message.
        """

    @abstractmethod
    def close(self) -> None:
        """Ends the workers, and gives their devices back."""

    def as_completed(self, futures: Collection[Future[Result]]) -> Iterator[Future[Result]]:
        """Yields each future when it is done.

        The driver's main thread must wait through this method or `wait` for anything that depends
        on a task, because a rank inside the driver's process does its work during that wait.
        """
        return as_completed(futures)

    def wait(self, future: Future[Result]) -> Result:
        """Waits for a future, and returns its result."""
        (done,) = self.as_completed([future])
        return done.result()

    def describe(self) -> str:
        """Says where the workers run."""
        return self.platform.name
