"""Calls all the ranks or all the replicas at once, or an object that lives on each of them."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from torch.profiler import record_function

from galley.cluster.pool import Result, WorkerPool
from galley.cluster.worker import Worker

Held = TypeVar("Held")
Argument = TypeVar("Argument")
Arguments = ParamSpec("Arguments")


class WorkerGroup:
    """The workers of a pool that have one role: the trainer's ranks, or the replicas."""

    def __init__(self, pool: WorkerPool, role: str = "rank") -> None:
        self.pool, self.platform, self.distributed = pool, pool.platform, pool.distributed
        self.specs = [spec for spec in pool.specs if spec.role == role]
        self.size = len(self.specs)

    def submit(self, phase: str, function: Callable[[Worker], Result]) -> Future[list[Result]]:
        """Starts `function` on every member. The future holds their results, in order."""
        return self.pool.submit(phase, dict.fromkeys(self.specs, function))

    def call(self, phase: str, function: Callable[[Worker], Result]) -> list[Result]:
        """Does what `submit` does, and waits for the results."""
        return self.pool.wait(self.submit(phase, function))

    def close(self) -> None:
        self.pool.close()


class RemoteObject(Generic[Held]):
    """A handle on an object of which each member of a group holds its own instance."""

    def __init__(self, workers: WorkerGroup, name: str, make: Callable[[Worker], Held]) -> None:
        self.workers, self.name = workers, name
        workers.call(f"starting the {name}", partial(_create, name, make))

    def submit(
        self,
        method: Callable[Concatenate[Held, Arguments], Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[list[Result]]:
        """Starts a method on every member's instance. The future holds their results, in order."""
        function = partial(_invoke, self.name, method.__name__, args, kwargs)
        return self.workers.submit(f"{self.name}.{method.__name__}", function)

    def call(
        self,
        method: Callable[Concatenate[Held, Arguments], Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Result]:
        """Does what `submit` does, and waits for the results."""
        return self.workers.pool.wait(self.submit(method, *args, **kwargs))

    def scatter(
        self, method: Callable[[Held, Argument], Result], arguments: Mapping[int, Argument]
    ) -> Future[list[Result]]:
        """Starts a method on the members with these numbers, each with its own argument.

        An object that several members get is pickled, and put in Ray's object store, only once.
        """
        by_identity = {
            id(argument): partial(_invoke, self.name, method.__name__, (argument,), {})
            for argument in arguments.values()
        }
        tasks = {self.workers.specs[n]: by_identity[id(arg)] for n, arg in arguments.items()}
        return self.workers.pool.submit(f"{self.name}.{method.__name__}", tasks)


def _create(name: str, make: Callable[[Worker], Any], worker: Worker) -> None:
    worker.objects[name] = make(worker)


def _invoke(
    name: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], worker: Worker
) -> Any:
    with record_function(f"{name}.{method}"):
        return getattr(worker.objects[name], method)(*args, **kwargs)
