"""Applies a chat template, and finds out what it would leave out of a conversation."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateSyntaxError

from galley.errors import InputError
from galley.family import Renderer
from galley.family.tool_calls import CallFormat, ToolCall

Messages = Sequence[Mapping[str, Any]]
Arguments = Mapping[str, Any]

MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
"""Stands in for a piece of text, to show where the template puts that piece."""
QUESTION = {"role": "user", "content": "?"}


class ChatTemplate:
    """Holds a tokenizer's chat template, with the arguments that the recipe gives it."""

    def __init__(self, tokenizer: Any, name: str, arguments: Arguments, renderer: Renderer) -> None:
        self._tokenizer, self._arguments, self._renderer = tokenizer, arguments, renderer
        self.text: str = tokenizer.get_chat_template()
        # These would steer transformers, and never reach the template.
        own = inspect.signature(tokenizer.apply_chat_template).parameters
        reserved = {*own, "messages"} - {"tools", "documents"}
        self._words = set(re.findall(r"\w+", self.text)) - reserved
        for argument in arguments:
            if not self.takes(argument):
                raise InputError(
                    f"data.chat_template_kwargs.{argument} would do nothing: the chat template in "
                    f"{name} does not use it."
                )
        try:
            self.render([QUESTION])
        except InputError as error:
            # Any other error may be specific to this test conversation, so it is ignored.
            if isinstance(cause := error.__cause__, TemplateSyntaxError):
                raise InputError(
                    f"The chat template in {name} is not valid Jinja: line {cause.lineno}: "
                    f"{cause.message}"
                ) from None
        self._hidden_marks = lru_cache(maxsize=1024)(self._find_hidden_marks)

    def takes(self, argument: str) -> bool:
        return argument in self._words

    def wraps_results_in(self, tag: str) -> bool:
        """Returns True if the template itself puts this tag around a tool's result."""
        call = {"id": "0" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        text = self._render_answer(answer, {"role": "tool", "content": MARK})
        return text.partition(MARK)[2].lstrip().startswith(f"</{tag}>")

    def render(
        self, messages: Messages, arguments: Arguments | None = None, *, open_answer: bool = True
    ) -> str:
        """Returns the conversation as text. A row's `arguments` override the recipe's."""
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=open_answer,
                **{**self._arguments, **(arguments or {})},
            )
        except Exception as error:  # a template is a program, and can raise anything
            roles = ", ".join(message["role"] for message in messages[:12])
            raise InputError(
                f"the chat template refuses it: {str(error).rstrip('.')}. "
                f"Its roles are {roles}{', ...' * (len(messages) > 12)}."
            ) from error
        return text

    @cached_property
    def has_thinking_field(self) -> bool:
        answer = {"role": "assistant", "content": "!", self._renderer.thinking_field: MARK}
        return MARK in self._render_answer(answer)

    @cached_property
    def call_format(self) -> CallFormat | None:
        """Returns the parser of the calls that this template writes, if the Renderer has one."""
        probe = ToolCall("f", {"x": 1})
        function = {"name": probe.name, "arguments": probe.arguments}
        call = {"id": "0" * 9, "type": "function", "function": function}
        text = self._render_answer({"role": "assistant", "content": "", "tool_calls": [call]})
        return self._renderer.find_call_format(text, probe)

    @cached_property
    def end_of_turn(self) -> str:
        """Returns the text that follows the content of an assistant's last turn."""
        return self._render_answer({"role": "assistant", "content": MARK}).partition(MARK)[2]

    def _render_answer(self, *turns: Mapping[str, Any]) -> str:
        try:
            return self.render([QUESTION, *turns], open_answer=False)
        except InputError:
            return ""

    def hidden_parts(self, messages: Messages, arguments: Arguments) -> list[tuple[int, str]]:
        """Returns what the template would not show, each as a turn's index and a key of it.

        The tools are turn -1. Thinking is not reported: templates drop earlier thinking by design.
        """
        parts: list[tuple[int, str]] = []

        def mark(turn: int, key: str) -> str:
            parts.append((turn, key))
            return f"{MARK}{len(parts) - 1}{MARK}"

        def marked(turn: int, key: str, value: Any) -> Any:
            if key == "tool_calls":
                functions = ({"name": mark(turn, key), "arguments": {}} for _ in value)
                return [{"id": "0" * 9, "type": "function", "function": f} for f in functions]
            if key == self._renderer.thinking_field:
                return ""
            if key == "role" or value in ("", None, [], {}):
                return value
            return mark(turn, key) if isinstance(value, str) or key not in self._words else value

        turns = [
            {key: marked(turn, key, value) for key, value in message.items()}
            for turn, message in enumerate(messages)
        ]
        if arguments.get("tools"):
            schema = {"type": "object", "properties": {}}
            function = {"name": mark(-1, "tools"), "description": "", "parameters": schema}
            arguments = {**arguments, "tools": [{"type": "function", "function": function}]}
        # Most rows have the same shape, and so the same marked conversation.
        shape = json.dumps([turns, arguments, len(parts)], default=str)
        return [parts[number] for number in self._hidden_marks(shape)]

    def _find_hidden_marks(self, shape: str) -> list[int]:
        turns, arguments, count = json.loads(shape)
        text = self.render(turns, arguments, open_answer=turns[-1]["role"] != "assistant")
        return [number for number in range(count) if f"{MARK}{number}{MARK}" not in text]
