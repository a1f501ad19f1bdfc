"""Brings the many spellings of messages and tools into the one that chat templates expect."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from galley.data.fields import decoded, is_blank, is_text
from galley.errors import InputError

Message = dict[str, Any]
Messages = list[Message]

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"),
    "tool": (
        "tool",
        "function",
        "observation",
        "ipython",
        "tool_response",
        "tool_result",
        "function_response",
    ),
    "tool_call": ("tool_call", "function_call"),
}
ROLE_OF = {spelling: role for role, spellings in ROLES.items() for spelling in spellings}
ROLE_KEYS, CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text", "parts")
THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "loss", "train", "training")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    thinking: str = ""
    tool_calls: tuple[Mapping[str, Any], ...] = ()
    trained: bool = field(default=True, compare=False)
    """False for an assistant's turn that is only context."""
    extra: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The message's other keys, which the template may or may not show."""


def as_context(turns: list[Turn]) -> list[Turn]:
    return [replace(turn, trained=False) for turn in turns]


def alternating(texts: list[str]) -> list[Turn]:
    return [Turn(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]


def holds_messages(value: Any, *, strictly: bool = False) -> bool:
    """Returns True if a value is meant as messages, which a table's cell holds as JSON.

    Any list or object counts, unless `strictly` asks for an item with a known role.
    """
    if isinstance(value, list | dict) and not strictly:
        return True
    items = decoded(value)
    if isinstance(items, str):  # such as JSON that was cut short
        return bool(MESSAGES_AS_TEXT.match(items))
    return isinstance(items, list) and any(map(_looks_like_message, items))


def _looks_like_message(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and any(str(item.get(key)).lower() in ROLE_OF for key in ROLE_KEYS)
        and any(key in item for key in (*CONTENT_KEYS, "tool_calls"))
    )


def read_turns(value: Any, name: str) -> list[Turn]:
    messages = decoded(value)
    if isinstance(messages, dict):
        # `datasets` stores a sequence of objects as an object of sequences.
        is_columns = all(isinstance(column, list) for column in messages.values())
        rows = zip(*messages.values(), strict=False) if is_columns else [messages.values()]
        messages = [dict(zip(messages, row, strict=True)) for row in rows]
    if not (messages and isinstance(messages, list) and all(isinstance(m, dict) for m in messages)):
        raise InputError(
            f"the field '{name}' must be text, or a list of messages with 'role' and 'content', "
            f"not {value!r:.80}."
        )
    turns: list[Turn] = []
    for number, message in enumerate(messages, 1):
        try:
            for turn in _read_message(message):
                if turn.role == "tool_call":
                    turn = _joined_call(turns, turn)
                turns.append(turn)
        except InputError as error:
            raise InputError(f"turn {number} of '{name}': {error}") from None
    return turns


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = [decoded(tool) for tool in _as_list(decoded(value))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(
            f"the field 'tools' must be a list of JSON schemas, not {value!r:.80}. "
            "data.columns.ignore=[tools] trains without it."
        )
    return [_with_decoded_parameters(tool) for tool in tools]


def _with_decoded_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    if isinstance(function := tool.get("function"), dict):
        return {**tool, "function": _with_decoded_parameters(function)}
    return {key: decoded(item) if key == "parameters" else item for key, item in tool.items()}


def _read_message(message: Message) -> Iterator[Turn]:
    """Yields the message's turn, after any tool results that its content parts hold."""
    keys = {key: value for key, value in message.items() if value is not None and value == value}

    def take(*names: str) -> Any:
        return next((keys.pop(name) for name in names if name in keys), None)

    spelling = take(*ROLE_KEYS)
    if not isinstance(spelling, str):
        raise InputError(f"it needs a 'role' and a 'content', and holds {message!r:.80}.")
    role = ROLE_OF.get(spelling.strip().lower(), spelling)
    content = take(*CONTENT_KEYS, "refusal")
    if role == "tool_call":
        yield Turn(
            role, "", tool_calls=_read_calls(content), trained=_is_trained(take(*WEIGHT_KEYS))
        )
        return
    parts = _Parts(role, content)
    yield from parts.results
    trained = take(*WEIGHT_KEYS)
    if role != "assistant":
        if content is None:
            raise InputError(f"the '{spelling}' has no 'content'.")
        if parts.text or not parts.results:
            yield Turn(role, parts.text, extra=keys)
        return
    thoughts = [keys.pop(key) for key in THINKING_KEYS if key in keys]
    if not all(isinstance(thought, str) for thought in thoughts):
        raise InputError(f"its thinking must be text, not {thoughts!r:.80}.")
    thinking = "\n\n".join(dict.fromkeys(filter(None, [*thoughts, parts.thinking])))
    calls = (*_read_calls(take("tool_calls")), *_read_calls(take("function_call")), *parts.calls)
    if content is None and not calls:
        raise InputError(f"the '{spelling}' has neither 'content' nor 'tool_calls'.")
    yield Turn(role, parts.text, thinking, calls, _is_trained(trained), keys)


class _Parts:
    """Sorts a message's content, which OpenAI and Anthropic write as a list of typed parts."""

    def __init__(self, role: str, content: Any) -> None:
        self.text = self.thinking = ""
        self.calls: list[Mapping[str, Any]] = []
        self.results: list[Turn] = []
        is_parts = isinstance(content, list) and all(map(_is_part, content))
        if is_text(content):
            self.text = str(content)
        elif is_parts and (content or role != "tool"):
            for part in content:
                self._add(role, part)
        elif role == "tool" and content is not None:  # what the function returned
            self.text = json.dumps(content, ensure_ascii=False, default=str)
        elif content is not None:
            raise InputError(f"its content must be text or text parts, not {content!r:.80}.")

    def _add(self, role: str, part: Mapping[str, Any]) -> None:
        kind = part.get("type") or "text"
        text = next(
            (part[key] for key in ("text", "value", kind) if part.get(key) is not None), None
        )
        if kind in TEXT_PARTS and isinstance(text, str):
            self.text += text
        elif role == "assistant" and kind in THINKING_KEYS and isinstance(text, str):
            self.thinking += text
        elif role == "assistant" and kind in ("tool_use", "tool_call"):
            self.calls += _read_calls(text or part)
        elif kind == "tool_result":
            self.results.append(Turn("tool", _Parts("tool", part.get("content")).text))
        else:
            raise InputError(f"Galley trains on text, and cannot read its '{kind}' part.")


def _is_part(item: Any) -> bool:
    """A tool may return a list of objects that are no parts, such as search results."""
    kinds = (*TEXT_PARTS, *THINKING_KEYS, "tool_", "image", "input_", "audio", "video", "file")
    if not isinstance(item, dict):
        return False
    return str(item["type"]).startswith(kinds) if "type" in item else list(item) == ["text"]


def _read_calls(value: Any) -> tuple[Mapping[str, Any], ...]:
    return () if is_blank(value) else tuple(map(_read_call, _as_list(decoded(value))))


def _read_call(call: Any) -> Mapping[str, Any]:
    call = decoded(call)
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call needs a 'name' and 'arguments', and is {call!r:.80}.")
    given = (function.get(key) for key in ("arguments", "args", "input", "parameters"))
    arguments = decoded(next((value for value in given if not is_blank(value)), {}))
    if not isinstance(arguments, dict):
        raise InputError(
            f"the arguments for {function['name']} are not a JSON object: {arguments!r:.80}."
        )
    identity = {"id": call["id"]} if call.get("id") else {}
    function = {"name": function["name"], "arguments": arguments}
    return {**identity, "type": "function", "function": function}


def _joined_call(turns: list[Turn], call: Turn) -> Turn:
    """A call that is a message of its own belongs to the assistant's turn before it, if any."""
    before = turns.pop() if turns and turns[-1].role == "assistant" else Turn("assistant", "")
    calls, trained = before.tool_calls + call.tool_calls, before.trained and call.trained
    return Turn("assistant", before.content, before.thinking, calls, trained, before.extra)


def _is_trained(weight: Any) -> bool:
    if weight not in (None, 0, 1):
        raise InputError(f"its weight must be 0 or 1, not {weight!r:.80}.")
    return bool(weight != 0)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
