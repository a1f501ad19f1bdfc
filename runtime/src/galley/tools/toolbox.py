"""Opens what a recipe's agent works with, and knows the tools that each row is offered."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from galley.cluster.event_loop import EventLoop
from galley.credentials import redacted
from galley.errors import InputError, suggest
from galley.family.tool_calls import tool_name
from galley.recipe.agent import Agent
from galley.tools.loading import EnvironmentInfo, Schema
from galley.tools.mcp import McpTools
from galley.tools.pool import CallFailed, ToolPool, close_processes
from galley.tools.worker import ToolRequest, ToolWorker

logger = logging.getLogger(__name__)

ENVIRONMENT_COLUMN = "environment"
Environments = dict[str | None, EnvironmentInfo]


@dataclass(frozen=True)
class Toolbox:
    """Holds the agent's processes and servers. It is empty if the recipe has no agent."""

    settings: Agent
    pool: ToolPool | None = None
    mcp: McpTools | None = None
    functions: list[Schema] = field(default_factory=list)
    environments: Environments = field(default_factory=dict)
    _warned: set[tuple[str, str]] = field(default_factory=set)

    @property
    def files(self) -> list[Path]:
        return self.pool.files if self.pool else []

    @property
    def has_tools(self) -> bool:
        return any(map(self._schemas, self.environments or [None]))

    def environment_name(self, row: Mapping[str, Any]) -> str | None:
        """Returns the environment that a row chooses, or None unless there is a dict of them."""
        if not self.environments or None in self.environments:
            return None
        name = row.get(ENVIRONMENT_COLUMN)
        if name not in list(self.environments):
            hint = suggest(str(name), map(str, self.environments))
            raise InputError(
                f"its '{ENVIRONMENT_COLUMN}' is {name!r:.80}, which agent.environment does not "
                f"have. {hint}"
            )
        return name

    def schemas(self, row: Mapping[str, Any]) -> list[Schema]:
        """Returns the tools that a row's episodes may call."""
        return self._schemas(self.environment_name(row))

    def warn_once(self, tool: str, kind: str, cause: str, where: str) -> None:
        """Tells the user of a tool's first failure of each kind, which may be a bug in the tool."""
        if (tool, kind) not in self._warned:
            self._warned.add((tool, kind))
            logger.warning(
                "The tool %s %s, first at %s. The model is told, and train/tool_errors counts it.",
                *(tool, repr(redacted(cause))[1:-1], where),
            )

    def check_names(self) -> None:
        for environment in self.environments or [None]:
            names = Counter(map(tool_name, self._schemas(environment)))
            if twice := [name for name, count in names.items() if count > 1]:
                raise InputError(f"Two of the agent's tools are named '{twice[0]}'.")

    def _schemas(self, environment: str | None) -> list[Schema]:
        methods = self.environments[environment].schemas if self.environments else []
        return [*self.functions, *methods, *(self.mcp.schemas if self.mcp else [])]


@contextmanager
def open_toolbox(settings: Agent, episodes: int = 0) -> Iterator[Toolbox]:
    """Loads and checks the agent's code, connects to its servers, and starts workers for episodes.

    Starting them in the first rollout would stall it, and so change its batches.
    """
    with ExitStack() as stack:
        pool, mcp, functions, environments = None, None, list[Schema](), Environments()
        if settings.references:
            pool = stack.enter_context(closing(ToolPool(settings)))
            with closing(EventLoop()) as loop:  # a notebook's thread has a loop already
                functions, environments = loop.submit(_describe(pool, settings)).result()
                for process in pool.processes[:episodes]:
                    loop.submit(process.start()).result()
        if settings.mcp_servers:
            servers = McpTools(settings.mcp_servers, settings.timeout_seconds)
            mcp = stack.enter_context(closing(servers))
        toolbox = Toolbox(settings, pool, mcp, functions, environments)
        toolbox.check_names()
        yield toolbox


async def _describe(pool: ToolPool, settings: Agent) -> tuple[list[Schema], Environments]:
    """Has a worker describe the tools and the environments, and then ends it."""
    process = pool.processes[0]
    try:
        functions, environments = await process.run(ToolRequest(ToolWorker.describe, ()))
    except CallFailed as error:
        raise InputError(f"agent.environment: {settings.environment}() {error.cause}.") from None
    close_processes([process])
    return functions, environments
