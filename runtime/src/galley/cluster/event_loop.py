"""An asyncio event loop on a thread of its own, which synchronous code hands coroutines to."""

import asyncio
import threading
from collections.abc import Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


class EventLoop:
    """Keeps coroutines running while the driver trains, and beside a notebook's own loop."""

    def __init__(self) -> None:
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="galley-loop", daemon=True)
        self._thread.start()

    def start(self, coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Future[Result]]:
        """Starts coroutines together, and returns a future for each, by which it can be cancelled.

        Each runs to its first `await` before anything that they wake does. So requests that are
        made together reach the sampler as one batch, and a run repeats bit for bit.
        """

        async def start_all() -> list[Future[Result]]:
            return [asyncio.run_coroutine_threadsafe(c, self._loop) for c in coroutines]

        return asyncio.run_coroutine_threadsafe(start_all(), self._loop).result()

    def submit(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Starts one coroutine without waiting for the loop, so that another loop may call this."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        """Cancels the coroutines that still run, and ends the thread."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
