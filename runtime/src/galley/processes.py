"""Keeps a user's script from running again in the processes that Galley starts."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from galley.errors import InputError

REWARD_WORKER_VARIABLE = "GALLEY_REWARD_WORKER"
_main_lock = threading.Lock()


@contextmanager
def main_hidden() -> Iterator[None]:
    """Hides `__main__`, so that multiprocessing does not run the user's script in a new process."""
    with _main_lock:
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main


def refuse_in_reward_worker() -> None:
    """Raises in a reward worker, which gets here by importing a file that also starts the run."""
    if REWARD_WORKER_VARIABLE in os.environ:
        raise InputError(
            "it starts a run when it is imported, and every reward worker imports it. Put that "
            'code under `if __name__ == "__main__":`, or move the reward to a file of its own.'
        )
