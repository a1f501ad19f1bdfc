"""Defines the `agent` section of a recipe."""

from typing import Annotated, Self

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from galley.recipe.section import Section, Text

DEFAULT_TOOL_SECONDS = 60.0
DEFAULT_FURTHER_TOKENS = 4096
TOOL_KEYS = ("tools", "environment", "mcp_servers", "max_tool_tokens", "tool_timeout_seconds")

McpServer = Annotated[
    Annotated[Text, Tag("[one]")] | Annotated[list[Text], Field(min_length=1), Tag("[list]")],
    Discriminator(lambda value: "[list]" if isinstance(value, list) else "[one]"),
]


class Agent(Section):
    tools: list[Text] = []
    """Functions that the model may call, each as `file.py:name` or a built-in name."""
    environment: Text | None = None
    """`file.py:name` of a class, a factory or a dict of them, as TRL's `environment_factory`."""
    mcp_servers: list[McpServer] = []
    """Servers whose tools the model may call. Each is a URL, or a command as a list of words."""
    function: Text | None = None
    """`file.py:name` of a program `(row, base_url)`, which plays an episode on an endpoint."""
    max_turns: PositiveInt = 16
    """An episode ends after this many of the model's turns."""
    max_tokens: PositiveInt | None = None
    """Limits all that follows an episode's prompt. By default, `rollout.max_new_tokens` + 4096."""
    timeout_seconds: PositiveFloat = 600.0
    """An episode ends when its tools or its program have taken this long. Sampling is not timed."""
    max_tool_tokens: PositiveInt = 1024
    """A longer result of a tool is cut, and counts as an error."""
    tool_timeout_seconds: PositiveFloat | None = None
    """Limits one call of a tool. By default it is half of `timeout_seconds`, and at most 60."""
    max_stall_seconds: NonNegativeFloat = 1.0
    """In a rollout, the sampler waits this long in all for tools, so that its batches repeat."""
    workers: PositiveInt | None = None
    """The most processes for tools and programs. By default 16 for each core, from 128 to 1024."""
    host: Text = "127.0.0.1"
    """The address on which the endpoint of `function` listens."""

    @property
    def is_set(self) -> bool:
        return bool(self.tools or self.mcp_servers or self.reads_rows)

    @property
    def reads_rows(self) -> bool:
        """True if the user's code gets each row, and so may write the prompt itself."""
        return bool(self.environment or self.function)

    @property
    def references(self) -> list[str]:
        """Lists the names of all the Python code that the agent runs."""
        return [*self.tools, *filter(None, (self.environment, self.function))]

    @property
    def tool_seconds(self) -> float:
        return self.tool_timeout_seconds or min(DEFAULT_TOOL_SECONDS, self.timeout_seconds / 2)

    @model_validator(mode="after")
    def _keys_suit_the_agent(self) -> Self:
        if not self.is_set:
            self.refuse_changed(because="without agent.tools, environment, mcp_servers or function")
        if self.function:
            self.refuse_changed(
                *TOOL_KEYS, because="with agent.function, which calls its own tools"
            )
        else:
            self.refuse_changed("host", because="without agent.function")
        if not self.references:
            self.refuse_changed("workers", because="on MCP servers")
        return self
