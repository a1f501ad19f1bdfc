"""Groups of a job's processes, and a handle on an object that lives in each of a group's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from torch.profiler import record_function

from galley.cluster.worker import Task, Worker
from galley.plan.placement import WorkerSpec
from galley.platform import Platform

Resident = TypeVar("Resident")
Result = TypeVar("Result")
Share = TypeVar("Share")
Arguments = ParamSpec("Arguments")


class Fleet(ABC):
    """All the processes of a job. A launcher makes one."""

    platform: Platform
    slots: Sequence[WorkerSpec]
    distributed: bool
    """Whether torch.distributed joins the ranks."""

    @abstractmethod
    def run(self, phase: str, tasks: Mapping[WorkerSpec, Task]) -> Iterator[tuple[WorkerSpec, Any]]:
        """Runs the tasks side by side, and yields what they yield, as it comes."""

    @abstractmethod
    def close(self) -> None: ...

    def describe(self) -> str:
        return self.platform.name


class WorkerGroup:
    """The trainer's ranks, or the vLLM replicas."""

    def __init__(self, fleet: Fleet, role: str = "rank") -> None:
        self.fleet, self.platform, self.distributed = fleet, fleet.platform, fleet.distributed
        self.slots = [slot for slot in fleet.slots if slot.role == role]
        self.size = len(self.slots)

    def call(self, phase: str, function: Callable[[Worker], Result]) -> list[Result]:
        """Every member's result, in order."""
        tasks = dict.fromkeys(self.slots, partial(_yield_result, function))
        results = dict(self.fleet.run(phase, tasks))
        return [results[slot] for slot in self.slots]

    def close(self) -> None:
        self.fleet.close()


class RemoteObject(Generic[Resident]):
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
        """Gives each member its share, and yields the results as they come."""
        tasks = {
            slot: partial(_stream, self.name, method.__name__, share)
            for slot, share in zip(self.workers.slots, shares, strict=True)
        }
        phase = f"{self.name}.{method.__name__}"
        return (result for _, result in self.workers.fleet.run(phase, tasks))

    def tasks(
        self, method: Callable[[Resident, Share], object], shares: Sequence[Share]
    ) -> dict[WorkerSpec, Task]:
        """For the first members, to be run beside another group's."""
        return {
            slot: partial(_yield_result, partial(_invoke, self.name, method.__name__, (share,), {}))
            for slot, share in zip(self.workers.slots, shares, strict=False)
        }


def _yield_result(function: Callable[[Worker], Result], worker: Worker) -> list[Result]:
    return [function(worker)]


def _settle(name: str, make: Callable[[Worker], Any], worker: Worker) -> None:
    worker.objects[name] = make(worker)


def _invoke(
    name: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], worker: Worker
) -> Any:
    with record_function(f"{name}.{method}"):
        return getattr(worker.objects[name], method)(*args, **kwargs)


def _stream(name: str, method: str, share: Any, worker: Worker) -> Iterator[Any]:
    with record_function(f"{name}.{method}"):
        yield from getattr(worker.objects[name], method)(share)
