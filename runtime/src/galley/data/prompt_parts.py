"""Adds what a row keeps beside its prompt: a system prompt, earlier turns, context and options."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from galley.data.fields import Fields, decoded, is_text, is_texts
from galley.data.messages import (
    Turn,
    alternating,
    as_context,
    holds_messages,
    is_exchange,
    read_turns,
)
from galley.data.options import (
    OPTION_FIELDS,
    are_shown,
    find_options,
    options_around_answer,
    show_options,
)
from galley.data.transcripts import parse_transcript
from galley.errors import InputError
from galley.recipe.columns import Columns

CONVERSATIONS = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat")
QUESTIONS = ("prompt", "question", "problem", "instruction")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
HISTORIES = ("history", "chat_history", "conversation_history")
CONTEXTS = (
    *("instruction", "context", "contexts", "passage", "passages", "paragraph", "premise"),
    *("article", "story", "document", "documents", "body", "table_title", "table"),
    *("dialog", "dialogue"),
)
# These may instead be the text that the prompt asks for.
WRITINGS = ("article", "story", "document", "body", "dialog", "dialogue")
PASSAGE_KEYS = ("text", "content", "contents", "page_content", "sentences", "contexts")
PROMPT_PARTS = {
    *(*QUESTIONS, *SYSTEMS, *HISTORIES, *CONTEXTS, *OPTION_FIELDS),
    *("input", "instructions", "functions"),
}
"""Fields that are worth a warning when they are left out."""


class PromptParts:
    """Adds each part unless the conversation holds it already, or it is one of the `replies`."""

    def __init__(self, fields: Fields, columns: Columns, replies: Collection[str]) -> None:
        self._fields, self._columns, self._replies = fields, columns, replies
        self.options = find_options(fields, columns.options)
        """The options that the model is shown, under the row's own labels."""
        self.right_letter = ""
        """The answer, if the row gave its options as one right and several wrong ones."""
        if not (self.options or columns.answer or columns.response or len(replies) > 1):
            self.options, self.right_letter = options_around_answer(fields)

    def complete(self, turns: list[Turn], text_field: str) -> list[Turn]:
        """Returns the conversation with its parts. `text_field` gave the prompt as text, if any."""
        turns = list(turns)
        trained = (i for i, turn in enumerate(turns) if turn.role == "assistant" and turn.trained)
        asked = [i for i, turn in enumerate(turns[: next(trained, None)]) if turn.role == "user"]
        history = self._history(turns, text_field)
        if asked:
            question = turns[asked[-1]]
            text = self._with_context(text_field, question.content)
            shown = "\n".join([text, *(t.content for t in turns if t.role != "assistant")])
            pieces = [self._mapped_context(), text, self._unshown_options(shown)]
            turns[asked[-1]] = replace(question, content="\n\n".join(filter(None, pieces)))
        if history and history[0].role == "system":
            turns, history = _with_system(turns, history[0].content), history[1:]
        start = int(turns[0].role == "system")
        if history != turns[start : start + len(history)]:
            turns[start:start] = as_context(history)
        return _with_system(turns, self._system())

    def _with_context(self, field: str, prompt: str) -> str:
        """Returns a prompt of plain text, with the row's context before it and its input after."""
        if not field:
            return prompt
        # A mapped prompt of another name is most often a finished form of these two.
        skipped = {field} if field in (*QUESTIONS, "query", "input") else {"instruction", "input"}
        if field in ("prompt", "instruction"):
            skipped.add("story")
        names = [name for name in CONTEXTS if name not in skipped and not self._columns.context]
        texts = (self._context(name, prompt) for name in names)
        before = [text for text in texts if text.strip() not in prompt]
        if field == "instruction" and not is_text(value := self._fields.get("input") or ""):
            raise InputError(f"the field 'input' must be text, not {value!r:.80}.")
        detail = "" if "input" in skipped else self._context("input", prompt)
        # An instruction may hold a short input, such as "2", by chance.
        is_new = detail and (field == "instruction" or detail.strip() not in prompt)
        return "\n\n".join([*before, prompt, *([detail] if is_new else [])])

    def _context(self, name: str, prompt: str) -> str:
        value = self._fields.get(name)
        if value is None or self._fields.used.get(self._fields.name(name), "context") != "context":
            return ""
        text = "" if holds_messages(value, strictly=True) else _as_passages(value)
        is_reply = name in WRITINGS and text.strip() in self._replies
        if is_reply or (name in CONVERSATIONS and prompt.strip() in text):
            return ""
        if text:
            self._fields.use(name, "context")
        return text

    def _mapped_context(self) -> str:
        value = self._fields.get(self._columns.context or "")
        if value and not _as_passages(value):
            raise InputError(f"data.columns.context must name text, not {value!r:.80}.")
        return _as_passages(value)

    def _unshown_options(self, shown: str) -> str:
        field = self._columns.options or self._fields.first(OPTION_FIELDS)
        value = decoded(self._fields.get(field))
        if isinstance(value, str):  # written out, with their letters
            self._fields.use(field, "options")
            return "" if value.strip() in shown else value
        if self._columns.options and value and not self.options:
            raise InputError(f"data.columns.options must name a list, not {value!r:.80}.")
        return "" if are_shown(self.options, shown) else show_options(self.options)

    def _history(self, turns: list[Turn], text_field: str) -> list[Turn]:
        """Returns the earlier turns, without the question and its answer if they repeat those."""
        fields = self._fields
        field = fields.first([*HISTORIES, "context", *(CONVERSATIONS if text_field else ())])
        if not field or fields.used.get(fields.name(field), "earlier turns") != "earlier turns":
            return []
        history: list[Turn] = []
        with suppress(*[InputError] * (field in CONVERSATIONS)):  # the row reads without its copy
            history = _earlier_turns(fields.get(field), field)
        question = next((turn.content.strip() for turn in turns if turn.role == "user"), None)
        said = [(turn.role, turn.content.strip()) for turn in history]
        repeats = [index for index, pair in enumerate(said) if pair == ("user", question)]
        if field in CONVERSATIONS:  # a copy of the whole row, perhaps in other words
            history = history[: repeats[-1]] if repeats else []
        elif repeats and all(text in self._replies for _, text in said[repeats[-1] + 1 :]):
            fields.use(field, "earlier turns")
            history = history[: repeats[-1]]
        if history:
            fields.use(field, "earlier turns")
        return history

    def _system(self) -> str:
        is_responses_api = self._fields.used.get("input") == "prompt"
        field = self._fields.first([*SYSTEMS, *["instructions"] * is_responses_api])
        value = self._fields.get(field)
        if isinstance(value, list) and all(isinstance(part, dict) for part in value):
            value = read_turns({"role": "system", "content": value}, field)[0].content
        return value if isinstance(value, str) and self._fields.use(field, "system prompt") else ""


def _with_system(turns: list[Turn], system: str) -> list[Turn]:
    if system and turns[0].role != "system":
        return [Turn("system", system), *turns]
    if system.strip() in turns[0].content:
        return turns
    return [replace(turns[0], content=f"{system}\n\n{turns[0].content}"), *turns[1:]]


def _as_passages(value: Any) -> str:
    """Returns text, or passages that may have titles, as one text. Any other value gives none."""
    if isinstance(value, dict):
        title = value.get("title")
        text = next((value[key] for key in PASSAGE_KEYS if value.get(key)), None)
        if isinstance(title, list) and isinstance(text, list):
            return _as_passages(list(map(list, zip(title, text, strict=False))))
        return _as_passages([title, text] if title else text)
    if isinstance(value, list):
        texts = [_as_passages(item) for item in value if item != ""]
        return "\n\n".join(texts) if all(texts) else ""
    return str(value) if is_text(value) else ""


def _earlier_turns(value: Any, field: str) -> list[Turn]:
    """Reads messages; from a history, also pairs of question and answer, or a transcript."""
    value = decoded(value)
    if holds_messages(value, strictly=True):
        return read_turns(value, field)
    if field not in HISTORIES or not isinstance(value, str | list):
        return []
    if isinstance(value, str):
        transcript = parse_transcript(value)
        return read_turns(transcript, field) if transcript else []
    if value and all(map(is_exchange, value)):
        return read_turns(value, field)
    if all(is_texts(pair) and len(pair) == 2 for pair in value):
        value = [text for pair in value for text in pair]
    return alternating(value) if is_texts(value) and len(value) % 2 == 0 else []
