"""Adds what a row keeps beside its prompt: a system prompt, earlier turns, context and options."""

from dataclasses import replace
from typing import Any

from galley.data.fields import Fields, as_text, decoded, is_text, is_texts
from galley.data.messages import Turn, alternating, as_context, holds_messages, read_turns
from galley.data.options import (
    OPTION_FIELDS,
    are_shown,
    options_in_columns,
    parse_options,
    show_options,
)
from galley.data.transcripts import parse_transcript
from galley.errors import InputError
from galley.recipe.columns import Columns

SYSTEMS = ("system", "system_prompt", "system_message")
HISTORIES = ("history", "chat_history", "conversation_history")
CONTEXTS = (
    *("instruction", "context", "contexts", "passage", "paragraph", "article", "story"),
    *("document", "documents", "body", "table_title", "table", "dialog", "dialogue"),
)
PROMPT_PARTS = {*SYSTEMS, *HISTORIES, *CONTEXTS, *OPTION_FIELDS, "input", "functions"}
"""Fields that are worth a warning when they are left out."""


class PromptParts:
    """Each part is added only if the conversation does not hold it already."""

    def __init__(self, fields: Fields, columns: Columns) -> None:
        self._fields, self._columns = fields, columns
        self.options: dict[str, str] = {}
        """The options that the model is shown, under the row's own labels."""

    def with_context(self, field: str, prompt: str) -> str:
        """Returns a prompt of plain text, with the row's context before it and its input after."""
        names = [name for name in CONTEXTS if name != field and not self._columns.context]
        before = [text for name in names if (text := self._context(name)).strip() not in prompt]
        if field == "instruction" and not is_text(value := self._fields.get("input") or ""):
            raise InputError(f"the field 'input' must be text, not {value!r:.80}.")
        detail = "" if field == "input" else self._context("input")
        # An instruction may hold a short input, such as "2", by chance.
        is_new = detail and (field == "instruction" or detail.strip() not in prompt)
        return "\n\n".join([*before, prompt, *([detail] if is_new else [])])

    def complete(self, turns: list[Turn]) -> list[Turn]:
        turns = list(turns)
        if asked := [index for index, turn in enumerate(turns) if turn.role == "user"]:
            last, shown = turns[asked[-1]], "\n".join(turns[index].content for index in asked)
            pieces = [self._mapped_context(), last.content, self._unshown_options(shown)]
            turns[asked[-1]] = replace(last, content="\n\n".join(filter(None, pieces)))
        history = self._history()
        start = int(turns[0].role == "system")
        if history not in (turns[: len(history)], turns[start : start + len(history)]):
            turns[start:start] = as_context(history)
        return self._with_system(turns)

    def _context(self, name: str) -> str:
        text = as_text(self._fields.get(name))
        if not text or holds_messages(text) or self._fields.name(name) in self._fields.used:
            return ""
        self._fields.use(name, "context")
        return text

    def _mapped_context(self) -> str:
        value = self._fields.use(self._columns.context, "context") if self._columns.context else ""
        if value and not as_text(value):
            raise InputError(f"data.columns.context must name text, not {value!r:.80}.")
        return as_text(value)

    def _unshown_options(self, shown: str) -> str:
        field = self._columns.options or self._fields.first(OPTION_FIELDS)
        value = decoded(self._fields.get(field))
        if isinstance(value, str):  # written out, with their letters
            self._fields.use(field, "options")
            return "" if value.strip() in shown else value
        self.options = parse_options(value) if field else options_in_columns(self._fields)
        if field and self.options:
            self._fields.use(field, "options")
        elif self._columns.options and value:
            raise InputError(f"data.columns.options must name a list, not {value!r:.80}.")
        return "" if are_shown(self.options, shown) else show_options(self.options)

    def _history(self) -> list[Turn]:
        field = self._fields.first(HISTORIES) or "context"
        turns = _earlier_turns(self._fields.get(field), field)
        if turns:
            self._fields.used.setdefault(self._fields.name(field), "earlier turns")
        return turns

    def _with_system(self, turns: list[Turn]) -> list[Turn]:
        field = self._fields.first(SYSTEMS)
        if not isinstance(system := self._fields.get(field), str):
            return turns
        self._fields.use(field, "system prompt")
        if turns[0].role != "system":
            return [Turn("system", system), *turns]
        if system.strip() in turns[0].content:
            return turns
        return [replace(turns[0], content=f"{system}\n\n{turns[0].content}"), *turns[1:]]


def _earlier_turns(value: Any, field: str) -> list[Turn]:
    """Reads messages; from a history, also pairs of question and answer, or a transcript."""
    value = decoded(value)
    if not value:
        return []
    if holds_messages(value, strictly=True):
        return read_turns(value, field)
    if field not in HISTORIES:
        return []
    if isinstance(value, str):
        transcript = parse_transcript(value)
        return read_turns(transcript, field) if transcript else []
    if isinstance(value, list) and all(is_texts(pair) and len(pair) == 2 for pair in value):
        value = [text for pair in value for text in pair]
    return alternating(value) if is_texts(value) and len(value) % 2 == 0 else []
