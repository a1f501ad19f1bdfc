"""What runs inside a worker's own process, under either launcher."""

import multiprocessing
import os
import pickle
import secrets
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from galley.cluster.threads import set_rank_threads
from galley.cluster.worker import Rendezvous, Worker
from galley.errors import InputError
from galley.pickling import dumps
from galley.plan.placement import WorkerSpec
from galley.platform import Network, Platform


@dataclass(frozen=True)
class Launch:
    """What every worker of a run is told when it starts."""

    platform: Platform
    specs: Sequence[WorkerSpec]
    distributed: bool
    preload: Sequence[str]
    """Where ranks are forked, these modules are imported once for all of them."""
    vllm_preload: Sequence[str] = ()
    """The same, for the processes that run vLLM on a private Ray cluster."""
    authkey: bytes = field(default_factory=secrets.token_bytes, repr=False)
    """A worker opens another's shared host memory only if both have this multiprocessing key."""


@dataclass(frozen=True)
class TaskError:
    """An exception that a task raised, as text, since an exception may not survive pickling."""

    text: str
    is_bad_input: bool
    time: float = field(default_factory=time.time)


class WorkerProcess:
    """Runs pickled tasks on one worker. The first task makes it join the other ranks."""

    def __init__(self, launch: Launch, spec: WorkerSpec, rendezvous: Rendezvous) -> None:
        self._launch, self._spec, self._rendezvous = launch, spec, rendezvous
        self._worker: Worker | None = None

    def run(self, task: bytes) -> bytes | TaskError:
        """Returns the task's pickled result, or its error."""
        try:
            self._worker = self._worker or join(self._launch, self._spec, self._rendezvous)
            return dumps(pickle.loads(task)(self._worker))
        except InputError as error:
            return TaskError(str(error), is_bad_input=True)
        except Exception:
            return TaskError(traceback.format_exc(), is_bad_input=False)

    def close(self) -> None:
        """Closes the worker's objects, so that vLLM gives its shared memory back."""
        for held in self._worker.objects.values() if self._worker else ():
            if hasattr(held, "close"):
                held.close()


def join(launch: Launch, spec: WorkerSpec, rendezvous: Rendezvous) -> Worker:
    """Claims a worker's device, and has a rank join the process group."""
    platform, is_replica = launch.platform, spec.role == "replica"
    multiprocessing.current_process().authkey = launch.authkey
    if spec.runs_vllm:  # vLLM claims the devices
        return Worker(spec.number, platform, torch.device("cpu"), False, rendezvous)
    neighbours = sum(other.node == spec.node and not other.runs_vllm for other in launch.specs)
    # A replica sees only its own device.
    device = platform.claim_device(0 if is_replica else spec.devices.start, neighbours)
    devices = {n for other in launch.specs if other.node == spec.node for n in other.devices}
    set_rank_threads(platform, len(devices))
    if is_replica:
        return Worker(spec.number, platform, device, False, rendezvous)
    if launch.distributed:
        dist.init_process_group(
            platform.collective_backend,
            timeout=rendezvous.timeout,
            store=rendezvous.store("ranks"),
            rank=spec.number,
            world_size=sum(other.role == "rank" for other in launch.specs),
        )
    return Worker(spec.number, platform, device, launch.distributed, rendezvous)


def worker_variables(platform: Platform, spec: WorkerSpec, network: Network) -> dict[str, str]:
    """Returns a worker's environment variables. The user's values win over the platform's."""
    defaults = platform.worker_environment(network)
    if spec.has_megatron_tp:
        defaults |= platform.megatron_tp_environment()
    if spec.node_rank is not None:  # the replica's other nodes must reach this one
        defaults["VLLM_HOST_IP"] = network.address
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if spec.role != "rank":
        variables |= platform.replica_environment(spec.devices)
    return variables
