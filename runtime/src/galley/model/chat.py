"""Turns an episode's messages into tokens, and keeps each reply as the ids that were sampled."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from galley.errors import InputError
from galley.family.renderer import Reply
from galley.family.tool_calls import ToolCall, Tools, load_json, split_calls
from galley.model.chat_template import MARK, Arguments, Messages
from galley.model.tokenizer import ChatTokenizer

Message = dict[str, Any]
THINKING = "reasoning_content"
THINKING_MARK, CONTENT_MARK = f"{MARK}thinking{MARK}", f"{MARK}content{MARK}"


@dataclass(frozen=True)
class Context:
    """Holds a conversation as tokens, open for the assistant's turn."""

    tokens: tuple[int, ...]
    opens_thinking: bool
    text: str = field(repr=False)
    """The template's rendering of `shown`."""
    shown: tuple[Message, ...] = field(repr=False)
    """The escaped messages, with marks for each reply that `tokens` holds as it was sampled."""
    key: tuple[object, ...] = field(repr=False)
    """The template's arguments and then each message, in their normal forms."""
    tools: Tools = field(repr=False)


@dataclass(frozen=True)
class ParsedTurn:
    """Holds a sampled reply as a message."""

    message: Message
    calls: list[ToolCall]
    """Every call in order. A malformed one stays in the message's content, as text."""
    text: str
    """The whole reply as it was sampled, without its stop token."""


@dataclass(frozen=True)
class _SampledTurn:
    context: Context
    sampled: tuple[int, ...]
    marked: Message
    """The reply with marks in place of its content and thinking."""
    must_show: tuple[str, ...]
    """What a rendering has before the content's mark, if it keeps the reply's thinking."""
    is_still_thinking: bool


class Chat:
    """Renders the conversations of one episode, and remembers the replies to them.

    A conversation that continues a remembered reply extends that reply's ids, as long as the chat
    template still shows all that the model saw and wrote. Any other is encoded afresh.
    """

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer = tokenizer
        self._template, self._renderer = tokenizer.template, tokenizer.renderer
        self._turns: dict[tuple[object, ...], _SampledTurn] = {}

    def context(self, messages: Messages, arguments: Arguments) -> Context:
        """Returns the tokens to sample the next reply from. `arguments` are the template's."""
        try:
            return self._context(_checked_messages(messages), self._checked_arguments(arguments))
        except RecursionError:
            raise InputError("a message or a tool's schema is nested too deeply.") from None

    def read(
        self, context: Context, sampled: Sequence[int], stop: Sequence[str] = ()
    ) -> ParsedTurn:
        """Parses a reply, up to the first `stop` string, and remembers its ids."""
        renderer, sampled = self._renderer, tuple(map(int, sampled))
        text = self._tokenizer.decode(sampled[: -1 if self._ends(sampled) else None], special=True)
        text = text[: min((text.find(s) for s in stop if s and s in text), default=None)]
        block = renderer.split_thinking(text, opens_thinking=context.opens_thinking)
        reply = block or Reply("", text)
        content, calls = reply.text, list[ToolCall]()
        # A program that offers no tools may have a convention of its own, and needs the whole text.
        if context.tools and (call_format := self._template.call_format):
            content, calls = split_calls(content, call_format, context.tools)

        message: Message = {"role": "assistant", "content": content.strip()}
        marked, must_show = {**message, "content": CONTENT_MARK}, list[str]()
        # Without the field, some templates would cut the content at a tag that it only mentions.
        if reply.thinking.strip() or renderer.thinking_end in content:
            message[THINKING] = reply.thinking.strip()
        if reply.thinking.strip():
            marked[THINKING] = THINKING_MARK
            must_show.append(THINKING_MARK)
        if block and self._template.has_thinking_field:
            must_show.append(renderer.thinking_end)
        if valid := [call for call in calls if not call.problem]:
            message["tool_calls"] = [_call_entry(call.name, call.arguments) for call in valid]
            marked["tool_calls"] = [_call_entry(call.name, {}) for call in valid]
        self._turns[*context.key, _normal_form(message)] = _SampledTurn(
            context, sampled, self._show(marked), tuple(must_show), reply.is_still_thinking
        )
        return ParsedTurn(message, calls, text)

    def _context(self, messages: list[Message], arguments: Arguments) -> Context:
        key = (_dumps(arguments), *map(_normal_form, messages))
        tools, arguments = arguments.get("tools", ()), self._tokenizer.markup.escape(arguments)
        tokens = None
        if turn := self._last_sampled_turn(key):
            added = messages[len(turn.context.shown) + 1 :]
            shown = (*turn.context.shown, turn.marked, *map(self._show, added))
            text = self._template.render(shown, arguments)
            tokens = self._extend(turn, text)
        if tokens is None:
            shown = tuple(map(self._show, messages))
            text = self._template.render(shown, arguments)
            tokens = self._tokenizer.encode_escaped(text)
        self._check_that_all_is_shown(shown, arguments)
        return Context(tokens, self._renderer.opens_thinking(text), text, shown, key, tools)

    def _last_sampled_turn(self, key: tuple[object, ...]) -> _SampledTurn | None:
        lengths = sorted(set(map(len, self._turns)), reverse=True)
        return next(filter(None, (self._turns.get(key[:length]) for length in lengths)), None)

    def _extend(self, turn: _SampledTurn, text: str) -> tuple[int, ...] | None:
        """Returns the turn's ids and the glue after them, or None if `text` rewrites the turn."""
        if not text.startswith(turn.context.text):
            return None
        before, _, after = text[len(turn.context.text) :].partition(CONTENT_MARK)
        stops = [after.find(token) for token in self._tokenizer.stop_tokens if token in after]
        if not stops or not all(part in before for part in turn.must_show):
            return None
        glue, has_ended = after[min(stops) :], self._ends(turn.sampled)
        if turn.is_still_thinking:
            if has_ended:  # the template closes the thinking before the stop token
                return None
            glue = before.rpartition(THINKING_MARK)[2] + glue
        return turn.context.tokens + turn.sampled + self._tokenizer.encode_escaped(glue)[has_ended:]

    def _ends(self, sampled: Sequence[int]) -> bool:
        return bool(sampled) and sampled[-1] in self._tokenizer.stop_ids

    def _show(self, message: Message) -> Message:
        """Returns a message as the template is given it."""
        is_result = message["role"] == "tool"
        markup = self._tokenizer.result_markup if is_result else self._tokenizer.markup
        shown: Message = markup.escape(message)
        thinking = shown.pop(THINKING, None)
        if thinking is not None and self._template.has_thinking_field:
            shown[self._renderer.thinking_field] = thinking
        elif thinking:
            shown["content"] = self._renderer.write_turn(Reply(thinking, shown["content"]))
        return shown

    def _checked_arguments(self, arguments: Arguments) -> Arguments:
        given = {name: value for name, value in arguments.items() if name != "tools" or value}
        tools = given.get("tools", ())
        if not (isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)):
            raise InputError("'tools' must be a list of JSON schemas.")
        for name in given:
            if name != "tools" and not self._template.takes(name):
                raise InputError(f"the chat template has no argument '{name}'.")
        return given

    def _check_that_all_is_shown(self, shown: Messages, arguments: Arguments) -> None:
        for index, key in self._template.hidden_parts(shown, arguments):
            if key in ("tools", "content", "tool_calls"):
                what = f"the '{key}' of message {index + 1}, whose role is '{shown[index]['role']}'"
                raise InputError(
                    f"the chat template would not show {'the tools' if index < 0 else what}. "
                    "data.chat_template names another template."
                )


def _checked_messages(messages: Messages) -> list[Message]:
    """Returns the messages with text as each one's content, and objects as calls' arguments."""
    if not messages:
        raise InputError("the conversation has no messages.")
    checked = []
    for number, given in enumerate(messages, 1):
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise InputError(f"message {number} must be an object with a 'role'.")
        message = {"content": ""} | {key: item for key, item in given.items() if item is not None}
        for key in ("content", THINKING):
            if not isinstance(message.get(key, ""), str):
                raise InputError(f"the '{key}' of message {number} must be text.")
        if calls := message.pop("tool_calls", None):
            listed = calls if isinstance(calls, list | tuple) else [None]
            message["tool_calls"] = [_checked_call(call, number) for call in listed]
        checked.append(message)
    return checked


def _checked_call(call: Any, number: int) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"the 'tool_calls' of message {number} must be a list of named functions.")
    arguments = function.get("arguments") or {}
    try:
        arguments = load_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    if not isinstance(arguments, Mapping):
        raise InputError(f"the arguments of a call in message {number} are not a JSON object.")
    return {**call, **_call_entry(function["name"], arguments)}


def _call_entry(name: str, arguments: Mapping[str, Any]) -> Message:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _normal_form(message: Message) -> tuple[str, ...]:
    """Returns what a client preserves when it sends a message back."""
    calls = (_dumps(call["function"]) for call in message.get("tool_calls", ()))
    return message["role"], message["content"].strip(), message.get(THINKING, "").strip(), *calls


def _dumps(value: Any) -> str:
    try:
        return json.dumps(value, sort_keys=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"arguments and tools' schemas must be JSON: {error}.") from None
