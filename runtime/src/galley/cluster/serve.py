"""The life of a worker process: join the others, then run tasks until the line closes."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from galley.cluster.threads import set_rank_threads
from galley.cluster.wire import encode
from galley.cluster.worker import Rendezvous, Worker
from galley.errors import InputError
from galley.plan.placement import WorkerSpec
from galley.platform import Platform


class Kind(IntEnum):
    """The first byte of a message."""

    ITEM, DONE, REFUSED, FAILED, DIED = range(5)


@dataclass(frozen=True)
class Launch:
    """What all the processes of a job are told."""

    platform: Platform
    slots: Sequence[WorkerSpec]
    distributed: bool
    preload: Sequence[str]
    """Where ranks are forked, these modules are imported once for all of them."""


def serve(
    connection: Connection,
    launch: Launch,
    slot: WorkerSpec,
    rendezvous: Rendezvous,
    variables: Mapping[str, str],
) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # the driver saves, then ends us
    gc.freeze()  # or the collector would write to, and so copy, every page shared by forking
    os.environ.update(variables)  # a fork has those of its server's first job
    os.setpgid(0, 0)  # ends with all that it starts, and leaves Ctrl-C to the driver
    threading.Thread(target=_end_with_parent, daemon=True).start()
    worker = None
    while True:
        try:
            task = connection.recv_bytes()
        except (EOFError, OSError):
            break
        try:
            worker = worker or _join(launch, slot, rendezvous)
            _perform(task, worker, connection)
            kind, text = Kind.DONE, ""
        except InputError as error:
            kind, text = Kind.REFUSED, str(error)
        except Exception:
            kind, text = Kind.FAILED, traceback.format_exc()
        if connection.poll():  # nothing is sent in mid-task, so the line has closed
            break
        connection.send_bytes(bytes([kind]) + text.encode(errors="replace"))
    for resident in worker.objects.values() if worker else ():
        if hasattr(resident, "close"):
            resident.close()
    os._exit(0)


def _perform(task: bytes, worker: Worker, connection: Connection) -> None:
    """A function of its own, so that the last result does not stay in memory."""
    for item in pickle.loads(task)(worker):
        connection.send_bytes(bytes([Kind.ITEM]) + encode(item))


def _join(launch: Launch, slot: WorkerSpec, rendezvous: Rendezvous) -> Worker:
    platform = launch.platform
    if slot.role == "replica":  # vLLM claims the devices
        return Worker(slot.number, platform, torch.device("cpu"), False, rendezvous)
    ranks = [other for other in launch.slots if other.role == "rank"]
    neighbours = sum(other.node == slot.node for other in ranks)
    device = platform.claim_device(slot.devices.start, neighbours)
    devices = {n for other in launch.slots if other.node == slot.node for n in other.devices}
    set_rank_threads(platform, len(devices))
    if launch.distributed:
        dist.init_process_group(
            platform.collective_backend,
            timeout=rendezvous.timeout,
            store=rendezvous.store("ranks"),
            rank=slot.number,
            world_size=len(ranks),
        )
    return Worker(slot.number, platform, device, launch.distributed, rendezvous)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)
