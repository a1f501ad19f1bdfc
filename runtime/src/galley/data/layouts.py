"""Finds the conversation and the reference answer in a row, by usual names or by `data.columns`."""

import operator
from string import ascii_uppercase
from typing import Any

from galley.data.fields import Fields, decoded, is_text, is_texts
from galley.data.messages import (
    THINKING_KEYS,
    Turn,
    alternating,
    as_context,
    holds_messages,
    read_turns,
)
from galley.data.options import relabelled
from galley.data.prompt_parts import PromptParts
from galley.data.rows import Row, field_key
from galley.data.transcripts import parse_transcript, without_turn_end
from galley.errors import InputError, suggest
from galley.recipe.columns import Columns

CONVERSATIONS = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat")
LABELS = ("answerkey", "answer_key", "correct_answer", "correct", "label", "gold", "target")
FIELDS = {
    "prompt": (
        *("prompt", "question", "problem", "instruction", *CONVERSATIONS[:2]),
        *("query", *CONVERSATIONS[2:], "input", "content"),
    ),
    "answer": (
        *("reward_model.ground_truth", "answer", "expected_answer", "final_answer"),
        *("ground_truth", "solution", "output", *LABELS),
    ),
    "response": (
        *("completion", "response", "output", "generated_solution", "r1_solution_1"),
        *("solution", "chosen", "answer", "target"),
    ),
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response"),
}
MEDIA = ("image", "images", "video", "videos", "audio", "audios")


def known_fields(columns: Columns) -> set[str]:
    mapped = filter(None, columns.model_dump(exclude={"ignore"}).values())
    return {*map(field_key, mapped), *(name for names in FIELDS.values() for name in names)}


class Layout:
    """Reads one row as a question for RL, a demonstration for SFT or a preference for DPO."""

    def __init__(self, row: Row, columns: Columns) -> None:
        self._row, self._columns = row, columns
        self.fields = Fields(row, columns.ignore)
        self._parts = PromptParts(self.fields, columns)
        self.is_conversational = False
        """True if the prompt was given as messages, not as text."""
        for kind, name in columns.model_dump(exclude={"ignore"}, exclude_none=True).items():
            if not self.fields.has(name) and not self.fields.has(name.split(".")[0]):
                raise InputError(f"data.columns.{kind} names no field. {suggest(name, row)}")
            self.fields.use(name, kind)  # so that it is not also read by its usual meaning
        if media := next((name for name in MEDIA if decoded(self.fields.get(name))), ""):
            raise InputError(
                f"Galley trains on text, and the model would not see its '{media}'. "
                f"data.columns.ignore=[{media}] trains without that field."
            )

    def question(self) -> tuple[list[Turn], Turn | None]:
        """Returns the prompt, and the assistant's turn that followed it, if there was one."""
        turns = self._prompt(self._field("prompt"))
        if turns[-1].role == "assistant" and len(turns) > 1:
            return self._parts.complete(turns[:-1]), turns[-1]
        return self._parts.complete(turns), None

    def answer(self, *, has_last_turn: bool) -> Any:
        """Returns the reference answer, or None. `question` must have read the options."""
        field, options = self._field("answer"), self._parts.options
        if not self._columns.answer:
            if options and (field in ("solution", "output") or self.fields.get(field) is None):
                field = self.fields.first(LABELS) or field
            elif has_last_turn and not options and field in LABELS:
                return None  # such a label is about the conversation
        if self.fields.get(field) is None:
            return None
        return relabelled(self.fields.use(field, "answer"), options)

    def demonstration(self) -> list[Turn]:
        """Returns a conversation in which only the turns to learn from are `trained`."""
        columns, field, response = self._columns, self._field("prompt"), self._field("response")
        if not (columns.prompt or columns.response):
            names = CONVERSATIONS[:1] if response else CONVERSATIONS
            whole = (name for name in names if holds_messages(self.fields.get(name) or ""))
            field = next(whole, field)
        if not field and (turns := self._whole_response(response or "text", "conversation")):
            return self._parts.complete(turns)
        turns, is_whole = self._parts.complete(self._prompt(field)), field in CONVERSATIONS
        # `answer` or `solution` beside a finished conversation is a note on it, not one more turn.
        goes_on = columns.response or (not is_whole and response in ("completion", "response"))
        is_finished = turns[-1].role == "assistant" and not goes_on
        if is_finished or (is_whole and self.fields.get(response) is None):
            self.fields.use(field, "conversation")
            return turns
        return self._continued(turns, "response")

    def preference(self) -> tuple[list[Turn], list[Turn]]:
        """Returns two conversations, in which the turns that both share are not `trained`."""
        kinds, field = ("chosen", "rejected"), self._field("prompt")
        sides = [self._whole_response(self._field(kind), kind) for kind in kinds]
        if all(sides) and self.fields.get(field) is None:
            chosen, rejected = map(self._parts.complete, sides)
        else:
            prompt = self._parts.complete(self._prompt(field))
            chosen, rejected = (self._continued(prompt, kind) for kind in kinds)
        pairs = list(zip(chosen, rejected, strict=False))
        shared = next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs) - 1)
        if {turn.role for turn in (*pairs[shared], chosen[-1], rejected[-1])} != {"assistant"}:
            raise InputError(
                "'chosen' and 'rejected' must first differ in an assistant's turn and end in one."
            )
        context = as_context(chosen[:shared])
        return context + chosen[shared:], context + rejected[shared:]

    def _prompt(self, field: str) -> list[Turn]:
        value = self._required(field, "prompt")
        if isinstance(value, str) and not holds_messages(value):
            transcript = parse_transcript(value)
            # A prompt may quote a dialogue. It is a conversation if it waits for the assistant.
            if transcript and not transcript[-1]["content"].strip():
                return read_turns(transcript[:-1], field)
            if transcript and field in CONVERSATIONS:
                return read_turns(transcript, field)
            return [Turn("user", self._parts.with_context(field, value))]
        self.is_conversational = True
        if field in CONVERSATIONS and is_texts(value):
            return alternating(value)
        return read_turns(value, field)

    def _whole_response(self, field: str, purpose: str) -> list[Turn]:
        """Returns the turns of a response that states its own prompt, and none of any other."""
        value = self.fields.get(field)
        if isinstance(value, str) and not holds_messages(value):
            value = parse_transcript(value)
        turns = read_turns(value, field) if value and holds_messages(value) else []
        if len(turns) < 2 or turns[0].role not in ("system", "user"):
            return []
        self.fields.use(field, purpose)
        return turns

    def _continued(self, prompt: list[Turn], kind: str) -> list[Turn]:
        """Puts a response after the prompt, whose own assistant turns are only context."""
        field = self._field(kind)
        value = self._required(field, kind)
        if not (whole := self._whole_response(field, kind)):
            return as_context(prompt) + self._response(field, value, kind)
        is_written_out = isinstance(value, str) and not self.is_conversational
        if restated := _count_restated(prompt, whole, exactly=is_written_out):
            return as_context(prompt) + whole[restated:]
        if is_written_out:  # the prompt asks for a dialogue
            return [*as_context(prompt), Turn("assistant", value)]
        if prompt[-1].role != "user":
            return as_context(prompt) + whole
        # The prompt's field holds some other text, such as the last question or a flattened copy.
        if prompt[-1].content.strip() not in (turn.content.strip() for turn in whole):
            self.fields.used.pop(self.fields.name(self._field("prompt")), None)
        has_system = prompt[0].role == "system" and whole[0].role != "system"
        return prompt[:has_system] + whole

    def _response(self, field: str, value: Any, kind: str) -> list[Turn]:
        if holds_messages(value) or not is_text(value):
            return read_turns(value, field)
        if field == "answer" and (options := self._parts.options):
            value = relabelled(value, options)
            if type(value) is int and 0 <= value < len(options):  # it is shown under a letter
                value = ascii_uppercase[value]
        text, thought = without_turn_end(str(value)), self.fields.first(THINKING_KEYS)
        thinking = self.fields.get(thought)
        # Some data sets use `reasoning` as a switch.
        if kind == "response" and isinstance(thinking, str) and thinking not in ("on", "off"):
            return [Turn("assistant", text, self.fields.use(thought, "thinking"))]
        return [Turn("assistant", text)]

    def _required(self, field: str, kind: str) -> Any:
        if self.fields.get(field) is not None:
            return self.fields.use(field, kind)
        if empty := field or next(filter(self.fields.has, FIELDS[kind]), ""):
            raise InputError(f"the field '{self.fields.name(empty)}' is empty.")
        raise InputError(
            f"no field holds a {kind}. Expected one of {', '.join(FIELDS[kind])}; found "
            f"{', '.join(self._row) or 'no field'}. data.columns.{kind} names another."
        )

    def _field(self, kind: str) -> str:
        """Returns the name of the field that holds this kind of value, or else an empty name."""
        # A blank or null cell is a fault of its row, not a reason to read another column. A null
        # prompt is the exception: a table that merges several layouts has a column for each.
        is_there = self.fields.is_set if kind == "prompt" else self.fields.has
        return getattr(self._columns, kind) or next(filter(is_there, FIELDS[kind]), "")


def _count_restated(prompt: list[Turn], whole: list[Turn], *, exactly: bool) -> int:
    """Returns how many leading turns of a whole conversation the prompt holds too.

    The prompt may have more turns before them and, unless `exactly`, context or options in them.
    """
    holds = operator.eq if exactly else operator.contains
    for count in range(min(len(prompt), len(whole) - 1), 0, -1):
        pairs = zip(whole[:count], prompt[-count:], strict=True)
        if all(a.role == b.role and holds(b.content.strip(), a.content.strip()) for a, b in pairs):
            return count
    return 0
