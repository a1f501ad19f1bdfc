"""Runs an MCP server's command, and kills all its processes when it or the driver ends.

A closed stdin would not do: a server that is stuck in a tool never reads it. This file is run as a
script, with the driver's process id and the command, and leads a process group of its own.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress


def supervise(driver: int, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # a handler, which the server does not inherit
    server = subprocess.Popen(command)
    while os.getppid() == driver and server.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            server.wait(timeout=0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    supervise(int(sys.argv[1]), sys.argv[2:])
