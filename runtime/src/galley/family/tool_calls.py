"""Parses the tool calls in a model's reply, which chat templates write as JSON or as XML."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
MAX_DEPTH = 64  # well within the recursion limit of whatever copies or writes the arguments
SURROGATE = re.compile(r"[\ud800-\udfff]")
FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>")
# Some templates write these as Python does.
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
SCHEMA_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


@dataclass(frozen=True)
class ToolCall:
    """Holds one call that a model wrote, or tried to write."""

    name: str
    arguments: dict[str, Any]
    problem: str | None = None
    """A sentence that tells the model why the call cannot be run, if it is malformed."""


Tools = Sequence[Mapping[str, Any]]
CallFormat = Callable[[str, Tools], ToolCall]
"""Parses the text between the tags of one call, given the tools' JSON schemas."""


def split_calls(text: str, call_format: CallFormat, tools: Tools) -> tuple[str, list[ToolCall]]:
    """Returns the text without its well-formed calls, and all of its calls in order."""
    kept, calls, position = [], [], 0
    while (start := text.find(CALL_START, position)) >= 0:
        if (end := text.find(CALL_END, start)) < 0:
            calls.append(ToolCall("", {}, f"The tool call does not end with {CALL_END}."))
            break
        calls.append(call := call_format(text[start + len(CALL_START) : end], tools))
        end += len(CALL_END)
        kept.append(text[position : end if call.problem else start])
        position = end
    return "".join(kept) + text[position:], calls


def parse_json_call(text: str, tools: Tools) -> ToolCall:
    """Parses an object with the keys `name` and `arguments`."""
    try:
        call = load_json(text)
    except ValueError as error:
        return ToolCall("", {}, f"The tool call is not valid JSON: {error}.")
    if not isinstance(call, dict) or not isinstance(name := call.get("name"), str) or not name:
        return ToolCall("", {}, 'The tool call must be a JSON object with a "name".')
    if not isinstance(arguments := call.get("arguments", {}), dict):
        return ToolCall(name, {}, 'The "arguments" of the tool call must be a JSON object.')
    return ToolCall(name, arguments)


def parse_xml_call(text: str, tools: Tools) -> ToolCall:
    """Parses a function's tag around its parameters' tags. The schema gives the values' types."""
    if not (function := FUNCTION.match(text)):
        return ToolCall("", {}, "The tool call must begin with <function=NAME>.")
    name, position, arguments = function[1], function.end(), {}
    schemas = _parameter_schemas(name, tools)
    while parameter := PARAMETER.match(text, position):
        if (end := text.find("</parameter>", parameter.end())) < 0:
            return ToolCall(
                name, {}, "A parameter of the tool call does not end with </parameter>."
            )
        # Only the line breaks belong to the tags. Other white space may be a program's indentation.
        value = text[parameter.end() : end].removeprefix("\n").removesuffix("\n")
        arguments[parameter[1]] = _typed(value, _declared_types(schemas.get(parameter[1])))
        position = end + len("</parameter>")
    if text[position:].strip() not in ("</function>", ""):
        return ToolCall(name, {}, "A function may hold only <parameter=NAME> blocks.")
    return ToolCall(name, arguments)


def tool_name(tool: Mapping[str, Any]) -> Any:
    return _field(_unwrapped(tool), "name")


def load_json(text: str) -> Any:
    """Parses JSON into values that can be written as JSON again, or raises ValueError."""
    try:
        return _writable(json.loads(text), MAX_DEPTH)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def without_surrogates(text: str) -> str:
    """Replaces each half of a character, which no tokenizer or UTF-8 file takes."""
    return SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


def _writable(value: Any, depth: int) -> Any:
    if depth < 0:
        raise RecursionError
    if isinstance(value, dict):
        return {without_surrogates(key): _writable(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_writable(item, depth - 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("a number is not finite")
    return without_surrogates(value) if isinstance(value, str) else value


def _parameter_schemas(name: str, tools: Tools) -> Mapping[str, Any]:
    for tool in tools:
        if tool_name(tool) == name:
            schemas = _field(_field(_unwrapped(tool), "parameters"), "properties")
            return schemas if isinstance(schemas, Mapping) else {}
    return {}


def _declared_types(schema: Any) -> set[str]:
    declared = _field(schema, "type")
    types = set(map(str, declared if isinstance(declared, list) else [declared]))
    branches = _field(schema, "anyOf") or _field(schema, "oneOf")
    for branch in branches if isinstance(branches, list) else []:
        types |= {"object"} if _field(branch, "$ref") else _declared_types(branch)
    return types | ({"null"} if _field(schema, "nullable") else set())


def _unwrapped(tool: Any) -> Any:
    """Returns a tool's schema without OpenAI's `function` around it, which is optional."""
    return function if isinstance(function := _field(tool, "function"), Mapping) else tool


def _field(schema: Any, key: str) -> Any:
    """Reads a key of a schema, which a user wrote and which may have any shape."""
    return schema.get(key) if isinstance(schema, Mapping) else None


def _typed(text: str, types: set[str]) -> Any:
    """Returns the value that the text spells, unless the schema wants it as a string."""
    try:
        value = load_json(PYTHON_CONSTANTS.get(text.strip(), text))
    except ValueError:
        return text
    is_declared = types & SCHEMA_TYPES.get(type(value), set())
    return value if is_declared or "string" not in types else text
