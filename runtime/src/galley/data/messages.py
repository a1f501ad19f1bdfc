"""Converts the many formats of messages and tools to the one that chat templates expect."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from galley.data.fields import as_list, decoded, is_blank, is_text
from galley.errors import InputError

Message = dict[str, Any]
Messages = list[Message]

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "chatbot", "ai"),
    "tool": (
        "tool",
        "function",
        "observation",
        "ipython",
        "tool_response",
        "tool_result",
        "function_response",
        "function_call_output",
        "environment",
    ),
    "tool_call": ("tool_call", "function_call"),
}
ROLE_OF = {spelling: role for role, spellings in ROLES.items() for spelling in spellings}
ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts", "message")
# Some sets keep a question and its answer in one object.
EXCHANGE_KEYS = (("input", "output"), ("human", "assistant"), ("user", "assistant"))
THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "loss", "train", "training", "trainable", "loss_mask", "step_loss_mask")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLE_OF)})["']""")
THINKING_AND_CALL = re.compile(r"(\s*<(\w+)>.*?</\2>)\s*([\[{].*)", re.DOTALL)


@dataclass(frozen=True)
class Turn:
    """One message of a conversation, whichever way the row spelled it."""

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
        has_prose = re.search(r"}\s*]\s*[^\s,}\]]", items)
        return bool(re.match(r"\s*\[\s*{", items) and SPEAKER.search(items) and not has_prose)
    return isinstance(items, list) and any(map(_looks_like_message, items))


def _looks_like_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    role = item.get("role") or (item.get("from") if "value" in item else "")
    return str(role).lower() in ROLE_OF and bool(item.keys() & {*CONTENT_KEYS, "tool_calls"})


def is_exchange(item: Any) -> bool:
    return isinstance(item, dict) and any(item.keys() >= {*keys} for keys in EXCHANGE_KEYS)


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
            for each in _as_plain_messages(message):
                for turn in _read_message(each):
                    _append(turns, turn, is_developer=each.get("role") == "developer")
        except InputError as error:
            raise InputError(f"turn {number} of '{name}': {error}") from None
    if not turns:
        raise InputError(f"the field '{name}' is empty.")
    return turns


def _as_plain_messages(item: Message) -> Messages:
    """Returns the messages of an item that has no role: an exchange, or OpenAI's typed items."""
    if any(item.get(key) for key in ROLE_KEYS):
        return [item]
    if (kind := item.get("type")) in ("function_call", "function_call_output"):
        content = item.get("output", {**item, "id": item.get("call_id")})
        return [{"role": kind, "content": content, "tool_call_id": item.get("call_id")}]
    for question, answer in EXCHANGE_KEYS:
        if question in item and answer in item:
            keys = {"system": "system", "user": question, "assistant": answer}
            messages = [{"role": role, "content": item.get(key)} for role, key in keys.items()]
            return messages if item.get("system") else messages[1:]
    return [item]


def _read_message(message: Message) -> Iterator[Turn]:
    """Yields the message's turn, after any tool results that its content parts hold."""
    keys = {key: value for key, value in message.items() if value is not None and value == value}

    def take(*names: str) -> Any:
        return next((keys.pop(name) for name in names if name in keys), None)

    spelling = take(*ROLE_KEYS)
    if not isinstance(spelling, str):
        raise InputError(f"it needs a 'role' and a 'content', and holds {message!r:.80}.")
    role = ROLE_OF.get(spelling.strip().lower(), spelling)
    content, trained = take(*CONTENT_KEYS, "refusal"), take(*WEIGHT_KEYS)
    if role == "tool_call":
        match = THINKING_AND_CALL.fullmatch(content) if isinstance(content, str) else None
        text, call = (match[1], match[3]) if match else ("", content)
        if not (calls := _read_calls(call)):
            raise InputError(f"the '{spelling}' holds no call.")
        yield Turn(role, text, tool_calls=calls, trained=_is_trained(trained))
        return
    if role == "system" and content is None and not keys:  # a table's way to have none
        return
    parts = _Parts(role, content)
    yield from parts.results
    if role != "assistant":
        if content is None:
            raise InputError(f"the '{spelling}' has no 'content'.")
        if _read_calls(take("tool_calls")):
            raise InputError(f"the '{spelling}' has 'tool_calls', which only an assistant makes.")
        if parts.text or not parts.results:
            yield Turn(role, parts.text, extra=keys)
        return
    thoughts = [keys.pop(key) for key in THINKING_KEYS if key in keys]
    if not all(isinstance(thought, str) for thought in thoughts):
        raise InputError(f"its thinking must be text, not {thoughts!r:.80}.")
    thinking = "\n\n".join(dict.fromkeys(filter(None, [*thoughts, parts.thinking])))
    calls = (*_read_calls(take("tool_calls")), *_read_calls(take("function_call")), *parts.calls)
    if keys.get("function_calls"):
        calls += _read_calls(take("function_calls"))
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
            call = {"tool_call_id": part.get("tool_use_id")}
            self.results.append(Turn("tool", _Parts("tool", part.get("content")).text, extra=call))
        else:
            raise InputError(f"Galley trains on text, and cannot read its '{kind}' part.")


def _is_part(item: Any) -> bool:
    """Returns True for a typed part of a message. A tool's own objects are not parts."""
    kinds = (*TEXT_PARTS, *THINKING_KEYS, "tool_", "image", "input_", "audio", "video", "file")
    if not isinstance(item, dict):
        return False
    return str(item["type"]).startswith(kinds) if "type" in item else list(item) == ["text"]


def _read_calls(value: Any) -> tuple[Mapping[str, Any], ...]:
    return () if is_blank(value) else tuple(map(_read_call, as_list(decoded(value))))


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


def _append(turns: list[Turn], turn: Turn, *, is_developer: bool) -> None:
    """Adds a turn where templates expect it, which may be inside or before the last one."""
    last = turns[-1].role if turns else ""
    if turn.role == "tool_call":  # it belongs to the assistant's turn before it, if any
        before = turns.pop() if last == "assistant" else Turn("assistant", "")
        calls, trained = before.tool_calls + turn.tool_calls, before.trained and turn.trained
        content = turn.content + before.content
        turns.append(replace(before, content=content, tool_calls=calls, trained=trained))
    elif is_developer and last == "system":  # most templates take one system turn
        turns[-1] = replace(turns[-1], content=f"{turns[-1].content}\n\n{turn.content}")
    else:
        turns.append(turn)
        if turn.role == last == "tool":
            _sort_last_results(turns)


def _sort_last_results(turns: list[Turn]) -> None:
    """Puts results in the order of their calls, since most templates show no ids."""
    start = max((index + 1 for index, turn in enumerate(turns) if turn.role != "tool"), default=0)
    ids = [call.get("id") for call in turns[start - 1].tool_calls]
    if all(turn.extra.get("tool_call_id", "") in ids for turn in turns[start:]):
        turns[start:] = sorted(turns[start:], key=lambda t: ids.index(t.extra["tool_call_id"]))


def _is_trained(weight: Any) -> bool:
    if weight in (None, 1, "1", "true"):
        return True
    if weight in (0, "0", "false"):
        return False
    raise InputError(f"its weight must be 0 or 1, not {weight!r:.80}.")
