"""An MCP server for tests. It serves stdio, or HTTP on the listening socket that it is handed."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ListToolsResult


class TwoToolsAPage(MCPServer):
    async def _handle_list_tools(self, context, params):
        tools, start = await self.list_tools(), int((params and params.cursor) or 0)
        cursor = str(start + 2) if start + 2 < len(tools) else None
        return ListToolsResult(tools=tools[start : start + 2], next_cursor=cursor)


server = TwoToolsAPage("test", log_level="CRITICAL")
arrived = []


@server.tool()
def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b


@server.tool()
def variable(name: str) -> str:
    return os.environ[name]


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
async def meet(count: int) -> str:
    arrived.append(None)
    while len(arrived) < count:
        await asyncio.sleep(0.05)
    return "met"


@server.tool()
def refuse() -> str:
    raise ToolError("not today")


@server.tool()
def picture() -> list:
    return ["a cat", Image(data=b"meow", format="png")]


@server.tool()
def flood() -> str:
    return "x" * 3_000_000


@server.tool()
async def wait() -> str:
    await asyncio.Event().wait()


@server.tool()
async def freeze(mark: str) -> str:
    Path(mark).touch()
    time.sleep(600)


@server.tool()
def die() -> str:
    os._exit(1)


@server.tool()
def child() -> int:
    return subprocess.Popen(["sleep", "600"]).pid


@server.tool()
def arrivals() -> int:
    return len(arrived)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        server.run()
