"""Holds the connection to one MCP server, and makes a new one when that fails."""

import asyncio
import math
import os
import shutil
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio
import httpx2
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CallToolResult, Tool

from galley.tools import mcp_supervisor

# A server that is silent for this long after a failed call is started again.
PING_SECONDS = 5.0


class McpServer:
    """Is reached at a URL or started by a command. All of its methods run on one event loop."""

    def __init__(self, address: str | Sequence[str], start_timeout: float) -> None:
        self._address, self._start_timeout = address, start_timeout
        self._connection: _Connection | None = None
        self._lock, self._needs_ping = asyncio.Lock(), False
        self._finished_calls = 0

    async def list_tools(self) -> list[Tool]:
        client = await self._client()
        async with asyncio.timeout(self._start_timeout):
            page = await client.list_tools()
            tools = list(page.tools)
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                tools += page.tools
        return tools

    async def call(self, name: str, arguments: dict[str, Any], timeout: float) -> CallToolResult:
        """Calls a tool. The time that the server takes to start again is not part of `timeout`."""
        client = await self._client()
        try:
            async with asyncio.timeout(timeout):
                result = await client.call_tool(name, arguments)
        except BaseException:  # a call that is cancelled may have left the server stuck, too
            self._needs_ping = True
            raise
        self._finished_calls += 1
        return result

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()

    async def _client(self) -> Client:
        async with self._lock:
            if self._connection and self._needs_ping:
                # A server that takes one call at a time may have the ping behind a long queue.
                before = self._finished_calls
                if not await self._connection.answers() and self._finished_calls == before:
                    await self._connection.close()
            if not self._connection or self._connection.has_ended():
                await self.close()
                self._connection = _Connection(self._address, self._start_timeout)
            self._needs_ping = False
        return await self._connection.client()


class _Connection:
    """Keeps a client open in a task of its own, since the task that enters it must leave it."""

    def __init__(self, address: str | Sequence[str], timeout: float) -> None:
        self._client: Client | None = None
        self._problem = f"it did not answer within {timeout:g} seconds"
        self._replies: object = None
        self._settled = asyncio.Event()
        # Only anyio's own cancellation lets the transport finish stopping the server.
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self._task = asyncio.create_task(self._hold(address))

    async def client(self) -> Client:
        await self._settled.wait()
        if not self._client:
            raise ConnectionError(self._problem)
        return self._client

    async def answers(self) -> bool:
        """Pings the server by listing its tools, which every version of the protocol allows."""
        try:
            if self._client:  # one that still starts has a deadline of its own
                await asyncio.wait_for(self._client.list_tools(), PING_SECONDS)
        except Exception:
            return False
        return True

    def has_ended(self) -> bool:
        is_at_eof = (
            isinstance(self._replies, MemoryObjectReceiveStream)
            and not self._replies.statistics().open_send_streams
        )
        return is_at_eof or self._task.done()

    async def close(self) -> None:
        self._scope.cancel()
        await asyncio.wait([self._task])

    async def _hold(self, address: str | Sequence[str]) -> None:
        try:
            with self._scope:
                transport = _http(address) if isinstance(address, str) else self._stdio(address)
                client = Client(transport, cache=None, validate_tool_results=False)
                async with client as self._client:
                    self._scope.deadline = math.inf
                    self._settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._problem = describe(error)
        finally:
            self._settled.set()

    @asynccontextmanager
    async def _stdio(self, command: Sequence[str]) -> AsyncIterator[Any]:
        program = sys.executable if command[0] == "python" else shutil.which(command[0])
        if program is None:
            raise FileNotFoundError(f"there is no program '{command[0]}'")
        arguments = ["-I", mcp_supervisor.__file__, str(os.getpid()), program, *command[1:]]
        server = StdioServerParameters(command=sys.executable, args=arguments, env={**os.environ})
        # In a notebook, sys.stderr is not a file that a process can write to.
        async with stdio_client(server, errlog=sys.__stderr__ or sys.stderr) as streams:
            self._replies = streams[0]
            yield streams


@asynccontextmanager
async def _http(url: str) -> AsyncIterator[Any]:
    # The defaults would cut off a slow tool, and queue calls behind a hundred others.
    async with (
        httpx2.AsyncClient(timeout=None, limits=httpx2.Limits(max_connections=None)) as http,
        streamable_http_client(
            url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


def describe(error: BaseException) -> str:
    """Returns the message of the error that is behind a task group's or a transport's."""
    if isinstance(error, BaseExceptionGroup):
        return describe(error.exceptions[0])
    if isinstance(error.__cause__, httpx2.HTTPError):
        return describe(error.__cause__)
    return str(error).rstrip(".") or type(error).__name__
