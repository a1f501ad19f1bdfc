"""Starts and prepares the processes in which users' rewards and tools run."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import AbstractContextManager
from io import TextIOWrapper
from multiprocessing.context import SpawnProcess

from galley.environment import environment
from galley.processes import USER_PROCESS_VARIABLE, kill_with_group, main_hidden

SAFE_PATH_VARIABLE = "PYTHONSAFEPATH"


def safe_path() -> AbstractContextManager[None]:
    """Keeps a `signal.py` in the working directory from breaking a new Python as it starts."""
    return environment({SAFE_PATH_VARIABLE: os.environ.get(SAFE_PATH_VARIABLE) or "galley"})


class UserProcess(SpawnProcess):
    """A new Python process, whose first act must be `prepare_for_user_code`."""

    def start(self) -> None:
        with main_hidden(), safe_path():
            super().start()

    def terminate(self) -> None:
        """Kills the process and whatever it has started. It ignores SIGTERM."""
        kill_with_group(self)


def prepare_for_user_code() -> None:
    """Gives this process a group of its own, which outlasts SIGTERM and ends with the driver."""
    os.setsid()  # Ctrl-C is the driver's to handle
    signal.signal(signal.SIGTERM, lambda *_: None)  # the driver still finishes its step
    # Users' code ends its own forks with that signal, as when it limits a check's time.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    _end_with_driver()
    os.environ[USER_PROCESS_VARIABLE] = "1"
    if os.environ.get(SAFE_PATH_VARIABLE) == "galley":  # its own scripts need their folder
        del os.environ[SAFE_PATH_VARIABLE]
    multiprocessing.set_start_method(None, force=True)  # its own processes get the default
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, write_through=True)


def _end_with_driver() -> None:
    """Has a shell kill this process group when the driver's end of a pipe closes.

    A thread could not do it while a call is stuck in C and holds the interpreter's lock.
    """
    driver = multiprocessing.parent_process()
    assert driver is not None
    script = "trap '' TERM; read -r _; kill -s KILL 0"
    command = ["/bin/sh", "-c", script, "galley.watchdog"]
    subprocess.Popen(command, stdin=driver.sentinel, stdout=subprocess.DEVNULL)
