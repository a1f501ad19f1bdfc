"""Runs the user's tools, environments and programs, in processes that can be killed.

One process imports the user's files, and forks the workers. It imports neither torch nor pydantic.
"""

import asyncio
import gc
import inspect
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

from galley.errors import InputError
from galley.rewards.agent_result import copy_environment
from galley.rewards.results import RewardResult, read_result
from galley.tools.loading import (
    AgentCode,
    EnvironmentInfo,
    Function,
    Schema,
    describe_environment,
    schemas_of,
    tools_of,
)
from galley.tools.randomness import find_generators, seed_generators
from galley.user_code import local_modules
from galley.user_process import prepare_for_user_code

MAX_ERROR_CHARACTERS = 100_000


@dataclass(frozen=True)
class ToolRequest:
    """Asks a worker to call one of the methods of `ToolWorker`."""

    method: Function
    arguments: Sequence[Any]
    seed: int = 0
    timeout: float | None = None


@dataclass(frozen=True)
class Raised:
    """Takes the place of a request's result if the user's code raised an exception."""

    kind: str
    message: str
    place: str
    """The file and line in the user's own code, if the exception passed through any."""


class _Interrupt(BaseException):
    """Ends a call at its time limit. A tool's own `except Exception` does not catch it."""


class ToolWorker:
    """Serves one episode or one call at a time, and keeps its environments for the next."""

    def __init__(self, code: AgentCode, files: Collection[Path], generators: Sequence[Any]) -> None:
        self._files, self._generators = files, generators
        self._code, self._tools = code, code.tools
        self._instances: dict[str | None, Any] = {}
        self._environment: Any = None
        # One loop serves the whole run, since a client that a tool keeps is tied to its loop.
        self._runner = asyncio.Runner()
        self._request = ToolRequest(ToolWorker.close, ())

    def describe(self) -> tuple[list[Schema], dict[str | None, EnvironmentInfo]]:
        """Describes the code, and leaves the process unfit for other work."""
        instances = {name: self._instance(name) for name in self._code.factories}
        # To make a schema, transformers would spend seconds on importing torch.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
        found = {name: describe_environment(each) for name, each in instances.items()}
        return schemas_of(self._code.tools), found

    def reset(self, name: str | None, row: Mapping[str, Any]) -> str:
        self._environment = self._instance(name)
        self._tools = self._code.tools | tools_of(self._environment)
        parameters = inspect.signature(self._environment.reset).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        columns = {key: value for key, value in row.items() if takes_any or key in parameters}
        return _observation(self._call(self._environment.reset, **columns)) or ""

    def call_tool(self, name: str, arguments: Mapping[str, Any], max_characters: int) -> str:
        return _as_text(self._call(self._tools[name], **arguments))[:max_characters]

    def answer(self, reply: str) -> str | None:
        return _observation(self._call(self._environment.get_user_message, reply))

    def get_reward(self) -> RewardResult:
        return read_result(self._call(self._environment.get_reward))

    def copy_environment(self) -> bytes:
        return copy_environment(self._environment)

    def run_program(self, row: Mapping[str, Any], base_url: str) -> RewardResult | None:
        assert self._code.program is not None
        returned = self._call(self._code.program, row, base_url)
        return None if returned is None else read_result(returned)

    def close(self) -> None:
        """Drops the environments, so that their finalisers run before the process is killed."""
        if self._instances:
            self._instances, self._environment, self._tools = {}, None, {}
            gc.collect()

    def serve(self, connection: Connection) -> None:
        signal.signal(signal.SIGALRM, _interrupt)
        connection.send(os.getpid())
        while True:
            self._request = request = connection.recv()
            try:
                result = request.method(self, *request.arguments)
            except _Interrupt:
                result = TimeoutError()
            except BaseException as error:  # sys.exit too
                is_ours = (
                    isinstance(error, InputError) and request.method is not ToolWorker.call_tool
                )
                result = error if is_ours else self._raised(error)
            connection.send(result)

    def _raised(self, error: BaseException) -> Raised:
        while isinstance(error, BaseExceptionGroup):  # its own text names no cause
            error = error.exceptions[0]
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).resolve() in self._files]
        place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        return Raised(type(error).__name__, _as_text(error)[:MAX_ERROR_CHARACTERS], place)

    def _instance(self, name: str | None) -> Any:
        if name not in self._instances:
            self._instances[name] = self._call(self._code.factories[name])
        return self._instances[name]

    def _call(self, function: Function, /, *arguments: Any, **keywords: Any) -> Any:
        """Calls a plain or an async function. Interrupting it saves the environment's state."""
        seed_generators(self._generators, self._request.seed)
        signal.setitimer(signal.ITIMER_REAL, self._request.timeout or 0)
        try:
            returned = function(*arguments, **keywords)  # outside the loop: it may run its own
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        if not inspect.isawaitable(returned):
            return returned
        task = asyncio.ensure_future(returned, loop=self._runner.get_loop())
        self._runner.run(asyncio.wait([task], timeout=self._request.timeout))
        if task.cancel():
            self._runner.run(asyncio.wait([task]))
            raise _Interrupt
        return task.result()


def _interrupt(*_: object) -> None:
    raise _Interrupt


def _observation(returned: Any) -> str | None:
    """Reads what `reset` or `get_user_message` returned, whose `str` might be a Python literal."""
    if returned is None:
        return None
    if not (isinstance(returned, str) or _are_text_blocks(returned)):
        raise InputError(f"must return text or None, not {returned!r:.80}")
    return _as_text(returned)


def _as_text(result: Any) -> str:
    """Returns `str(result)`, or the text of a list of content blocks, as TRL shows them."""
    if _are_text_blocks(result):
        result = "".join(str(block.get("text", "")) for block in result)
    return str(result).encode(errors="replace").decode()


def _are_text_blocks(value: Any) -> bool:
    blocks = value if isinstance(value, list) else []
    return bool(blocks) and all(isinstance(b, dict) and b.get("type") == "text" for b in blocks)


def fork_workers(
    driver: Connection, tools: Sequence[str], environment: str | None, program: str | None
) -> None:
    """Loads the user's code, and then forks a worker for each connection that the driver sends."""
    prepare_for_user_code()
    multiprocessing.current_process().daemon = False  # a tool may start processes
    imported = set(sys.modules)
    try:
        code = AgentCode.load(tools, environment, program)
    except InputError as error:
        driver.send(error)
        return
    modules = local_modules(sys.modules.keys() - imported)
    driver.send(list(modules))
    generators = find_generators(modules.values())
    gc.freeze()  # or each worker's collector would copy all the pages that they share
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the workers
    with suppress(EOFError):
        while True:
            with Connection(recv_handle(driver)) as connection:
                if not os.fork():
                    try:
                        driver.close()
                        os.set_inheritable(connection.fileno(), False)
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        prepare_for_user_code()
                        ToolWorker(code, modules.keys(), generators).serve(connection)
                    finally:
                        os._exit(0)
