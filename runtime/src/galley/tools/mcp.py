"""Offers the tools of MCP servers to episodes, which share one connection to each server."""

import asyncio
import json
import os
import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from galley.cluster.event_loop import EventLoop
from galley.credentials import VARIABLE, redacted_urls
from galley.errors import InputError, require_extra
from galley.tools.results import ToolResult

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock, Tool

    from galley.tools.mcp_server import McpServer


class McpTools:
    """Connects to each server, which is a URL or a command, and waits for its list of tools.

    In either, `${NAME}` stands for an environment variable, so that a recipe need hold no secret.
    """

    def __init__(self, servers: Sequence[str | Sequence[str]], timeout: float) -> None:
        require_extra("mcp", "mcp", "agent.mcp_servers")
        from galley.tools.mcp_server import McpServer

        self.schemas: list[dict[str, Any]] = []
        self._server_of: dict[str, McpServer] = {}
        self._servers = [McpServer(_expanded(address), timeout) for address in servers]
        self._loop, self._is_closed = EventLoop(), False
        try:
            listings = self._loop.start(map(_list_tools, self._servers, servers))
            for server, listing in zip(self._servers, listings, strict=True):
                for tool in listing.result():
                    self.schemas.append(_schema(tool))
                    self._server_of[tool.name] = server
        except BaseException:
            self.close()
            raise

    async def call(self, name: str, arguments: dict[str, Any], timeout: float) -> ToolResult:
        """Calls a tool from any event loop. Whatever goes wrong becomes the result."""
        if name not in self._server_of:
            return ToolResult.error(f"Tool {name} not found.")
        if self._is_closed:
            return ToolResult.error("The tool's server has been stopped.")
        try:
            to_json(arguments)  # in the transport, this failure would end every open call
        except ValueError:
            return ToolResult.error("The arguments cannot be sent as JSON.")
        call = _call(self._server_of[name], name, arguments, timeout)
        return await asyncio.wrap_future(self._loop.submit(call))

    def close(self) -> None:
        """Ends the connections, and the servers that were started by a command."""
        if not self._is_closed:
            self._is_closed = True
            for closing in self._loop.start(server.close() for server in self._servers):
                closing.result()
            self._loop.close()


def _expanded(address: str | Sequence[str]) -> str | list[str]:
    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"agent.mcp_servers uses {match[0]}. Set that environment variable.")
        return os.environ[match[1]]

    if not isinstance(address, str):
        return [VARIABLE.sub(value, word) for word in address]
    if not (url := VARIABLE.sub(value, address)).startswith(("http://", "https://")):
        raise InputError(
            f"agent.mcp_servers: '{redacted_urls(address)}' is not an HTTP URL. Write a command as "
            "a list inside the list, as in [[python, server.py]]."
        )
    return url


async def _list_tools(server: "McpServer", address: str | Sequence[str]) -> "list[Tool]":
    from galley.tools.mcp_server import describe

    is_url = isinstance(address, str)
    name = redacted_urls(address if isinstance(address, str) else shlex.join(address))
    try:
        tools = await server.list_tools()
    except Exception as error:
        advice = (
            "Check that it runs, and serves streamable HTTP at that URL."
            if is_url
            else "Check that the command runs by itself, and serves MCP over stdio."
        )
        raise InputError(
            f"agent.mcp_servers: '{name}' did not list its tools: "
            f"{redacted_urls(describe(error))}. {advice}"
        ) from None
    if not tools:
        raise InputError(f"agent.mcp_servers: '{name}' has no tools. Remove it.")
    return tools


async def _call(
    server: "McpServer", name: str, arguments: dict[str, Any], timeout: float
) -> ToolResult:
    from galley.tools.mcp_server import describe

    try:
        result = await server.call(name, arguments, timeout)
    except TimeoutError:
        return ToolResult.error(f"The tool did not finish within {timeout:g} seconds.")
    except Exception as error:
        return ToolResult.error(f"The tool's server failed: {redacted_urls(describe(error))}.")
    return ToolResult.error(_text(result)) if result.is_error else ToolResult(_text(result))


def _schema(tool: "Tool") -> dict[str, Any]:
    function = {
        "name": tool.name,
        "description": tool.description or "",
        "parameters": tool.input_schema,
    }
    return {"type": "function", "function": function}


def _text(result: "CallToolResult") -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_block_text, result.content))


def _block_text(block: "ContentBlock") -> str:
    if block.type == "resource_link":
        return f"[a link to {block.uri}]"
    text = getattr(block.resource if block.type == "resource" else block, "text", None)
    return f"[{block.type} left out: only text can be shown]" if text is None else str(text)
