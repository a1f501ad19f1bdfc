"""The WorkerGroup interface, and a handle on an object that lives on each of its ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch

from galley.platform import Platform

Resident = TypeVar("Resident")
Result = TypeVar("Result")
Share = TypeVar("Share")
Arguments = ParamSpec("Arguments")


@dataclass
class Worker:
    """What one rank knows about itself."""

    rank: int
    platform: Platform
    device: torch.device
    distributed: bool
    """Whether torch.distributed joins this rank to its group."""
    residents: dict[str, Any] = field(default_factory=dict)

    def peak_memory(self) -> int:
        return self.platform.peak_memory_bytes()


Task = Callable[[Worker], Iterable[Any]]


class WorkerGroup(ABC):
    size: int
    distributed: bool
    platform: Platform

    @abstractmethod
    def run(self, phase: str, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        """Runs one task on each rank, and yields what they yield with the rank, as it comes."""

    @abstractmethod
    def close(self) -> None: ...

    def call(self, phase: str, function: Callable[[Worker], Result]) -> list[Result]:
        """Every rank's result, in rank order."""
        results = dict(self.run(phase, [partial(_yield_result, function)] * self.size))
        return [results[rank] for rank in range(self.size)]


class Remote(Generic[Resident]):
    def __init__(self, workers: WorkerGroup, name: str, make: Callable[[Worker], Resident]) -> None:
        self.workers, self.name = workers, name
        workers.call(f"starting the {name}", partial(_settle, name, make))

    def call(
        self,
        method: Callable[Concatenate[Resident, Arguments], Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Result]:
        function = partial(_invoke, self.name, method.__name__, args, kwargs)
        return self.workers.call(f"{self.name}.{method.__name__}", function)

    def scatter(
        self, method: Callable[[Resident, Share], Iterable[Result]], shares: Sequence[Share]
    ) -> Iterator[Result]:
        """Gives each rank its share, and yields the results as they come."""
        tasks = [partial(_invoke, self.name, method.__name__, (share,), {}) for share in shares]
        return (result for _, result in self.workers.run(f"{self.name}.{method.__name__}", tasks))


def _yield_result(function: Callable[[Worker], Result], worker: Worker) -> list[Result]:
    return [function(worker)]


def _settle(name: str, make: Callable[[Worker], Any], worker: Worker) -> None:
    worker.residents[name] = make(worker)


def _invoke(
    name: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], worker: Worker
) -> Any:
    return getattr(worker.residents[name], method)(*args, **kwargs)
