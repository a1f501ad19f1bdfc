"""Forks the actors of a private CPU cluster from one process that has already imported torch.

A rehearsal starts 16 ranks on a laptop, where importing torch, transformers and Megatron in each
of them would take minutes. So Ray is given this module as its `py_executable`. It hands its
command line to the driver, which runs it in a child of multiprocessing's fork server.
"""

import gc
import multiprocessing
import os
import runpy
import shlex
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection, Listener

from galley.processes import main_hidden, start_fork_server

FORKING_PYTHON_VARIABLE = "GALLEY_FORKING_PYTHON"
PRELOAD = (__name__, "ray._private.workers.default_worker", "galley.cluster.ray.actors")


@contextmanager
def forking_python(
    folder: str, preload: Sequence[str], variables: Mapping[str, str]
) -> Iterator[str]:
    """Yields a command that stands in for `python`. It uses a Unix socket in `folder`."""
    address = f"{folder}/fork"
    start_fork_server([*PRELOAD, *preload], variables)
    with Listener(address) as listener:
        server = threading.Thread(target=_serve, args=(listener,), daemon=True)
        server.start()
        try:
            yield shlex.join([sys.executable, "-P", "-m", __name__, address])
        finally:
            with Client(address) as connection:
                connection.send(None)
            server.join()


def _serve(listener: Listener) -> None:
    while True:
        with suppress(EOFError, OSError), listener.accept() as caller:
            if not (request := caller.recv()):
                return
            context = multiprocessing.get_context("forkserver")
            with main_hidden():
                context.Process(target=_run, args=(caller, *request)).start()


def _run(caller: Connection, command: list[str], variables: dict[str, str]) -> None:
    """Does what `python COMMAND` would do. The caller waits until its connection closes."""
    from ray._private import ray_constants

    gc.freeze()  # or the collector would write to, and so copy, every page shared by forking
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # the driver saves, then ends us
    os.setpgid(0, 0)  # Ray kills a worker's process group, which must not be the driver's
    os.environ.clear()
    os.environ.update(variables)
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read its variable before the fork
    if command[0] == "-m":
        sys.argv = command[1:]
        runpy.run_module(command[1], run_name="__main__")
    else:
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    with Client(sys.argv[1]) as driver:
        driver.send((sys.argv[2:], dict(os.environ)))
        driver.poll(None)
