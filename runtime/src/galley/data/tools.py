"""Finds the schemas of the tools that a row offers the model."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from galley.data.fields import Fields, as_list, decoded
from galley.data.messages import Turn
from galley.data.rows import Row
from galley.errors import InputError
from galley.family.tool_calls import tool_name

Tool = dict[str, Any]
AgentTools = Callable[[Row], list[Tool]]
"""Returns the tools that the agent can call in a row's episodes."""


def row_tools(fields: Fields) -> list[Tool]:
    """Returns the tools in a row's own fields."""
    name = fields.first(["tools", "input.tools", "chat_template_kwargs.tools"])
    if name and fields.get(name) not in ("null", "None"):
        return _read_tools(fields.use(name, "tools"))
    name = fields.first(["functions", "function"])
    if tools := _functions_as_tools(fields.get(name)):
        fields.use(name, "tools")
    return tools


def take_tools(turns: list[Turn], tools: list[Tool]) -> tuple[list[Turn], list[Tool]]:
    """Returns the turns and the tools to give the template, so that each tool is shown once.

    The first message may bring tools of its own, or its text may list the row's already.
    """
    first, extra = turns[0], dict(turns[0].extra)
    if not tools and extra.get("tools"):
        tools = _read_tools(extra.pop("tools"))
    elif not tools and (tools := _functions_as_tools(extra.get("functions"))):
        del extra["functions"]
    if first.role == "system" and all(_is_listed(tool, first.content) for tool in tools):
        tools = []
    return [replace(first, extra=extra), *turns[1:]], tools


def offered_tools(own: list[Tool], callable_tools: list[Tool]) -> list[Tool]:
    """Returns the agent's tools, or those of them that the row lists, as the row describes them."""
    known = [tool_name(tool) for tool in callable_tools]
    if unknown := [tool_name(tool) for tool in own if tool_name(tool) not in known]:
        raise InputError(
            f"it offers the tool {unknown[0]!r:.80}, which the agent does not have. "
            "data.columns.ignore=[tools] offers the agent's own."
        )
    return own or callable_tools


def _is_listed(tool: Tool, text: str) -> bool:
    name = tool_name(tool)
    return bool(re.search(rf"""["']name["']\s*:\s*["']{re.escape(str(name))}["']""", text))


def _functions_as_tools(value: Any) -> list[Tool]:
    """Reads OpenAI's older form. A field of that name which holds no schemas gives none."""
    functions = decoded(value)
    if not (isinstance(functions, list) and all(isinstance(f, dict) for f in functions)):
        return []
    tools = [f if "function" in f else {"type": "function", "function": f} for f in functions]
    return _read_tools(tools) if all({"name", "function"} & f.keys() for f in functions) else []


def _read_tools(value: Any) -> list[Tool]:
    tools = [decoded(tool) for tool in as_list(decoded(value))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(
            f"the field 'tools' must be a list of JSON schemas, not {value!r:.80}. "
            "data.columns.ignore=[tools] trains without it."
        )
    return [_with_decoded_parameters(tool) for tool in tools]


def _with_decoded_parameters(tool: Tool) -> Tool:
    if isinstance(function := tool.get("function"), dict):
        return {**tool, "function": _with_decoded_parameters(function)}
    return {key: decoded(item) if key == "parameters" else item for key, item in tool.items()}
