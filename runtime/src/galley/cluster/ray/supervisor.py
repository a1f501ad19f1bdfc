"""Runs a worker's Ray process as a child, and ends everything that the child leaves behind.

Ray does not tell how an actor's process ended, and does not always end the processes that the
actor started, such as vLLM's TP workers. A parent process can do both. This module is the
`py_executable` of each rank and replica. It imports neither Ray nor torch, and no call passes
through it.
"""

import os
import runpy
import signal
import socket
import sys
import threading
from contextlib import suppress


def supervise(folder: str, command: list[str]) -> None:
    """Runs a Python script. The node actor connects to a socket in `folder` to watch it.

    The node actor receives the script's exit code. If it hangs up or dies, the script is killed.
    """
    # Schedulers send SIGTERM to every process, and the driver still needs its workers to save.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # while it is ignored, exit codes are lost
    listener = socket.create_server(f"{folder}/{os.getpid()}", family=socket.AF_UNIX)
    if not (child := os.fork()):
        listener.close()
        os.setpgid(0, 0)
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")
        return
    watchers: list[socket.socket] = []

    def kill_on_hang_up() -> None:
        watchers.append(listener.accept()[0])
        with suppress(OSError):
            watchers[0].recv(1)
        _kill_group(child)

    threading.Thread(target=kill_on_hang_up, daemon=True).start()
    _, status = os.waitpid(child, 0)
    _kill_group(child)
    for watcher in watchers:
        with suppress(OSError):
            watcher.sendall(b"%d" % os.waitstatus_to_exitcode(status))


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


if __name__ == "__main__":
    supervise(sys.argv[1], sys.argv[2:])
