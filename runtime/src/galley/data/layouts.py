"""Finds the conversation and the reference answer in a row, by usual names or by `data.columns`."""

from dataclasses import replace
from typing import Any

from galley.data.fields import Fields, decoded, is_text, is_texts
from galley.data.messages import Turn, alternating, as_context, holds_messages, read_turns
from galley.data.options import as_letter, relabelled
from galley.data.prompt_parts import CONVERSATIONS, QUESTIONS, PromptParts
from galley.data.rows import Row, field_key
from galley.data.transcripts import as_last_turn, parse_transcript
from galley.errors import InputError, suggest
from galley.recipe.columns import Columns

LABELS = (
    *("answerkey", "answer_key", "correct_answer", "correct_option", "correct", "answer_idx"),
    *("answer_index", "label", "gold", "target"),
)
# The names in each of these mean the same, so a table of several layouts has nulls in all but one.
ANSWERS = ("reward_model.ground_truth", "answer", "expected_answer", "final_answer", "ground_truth")
RESPONSES = ("completion", "response", "output")
FIELDS = {
    "prompt": (
        *(QUESTIONS[0], "question.stem", *QUESTIONS[1:], *CONVERSATIONS[:2], "query"),
        *(*CONVERSATIONS[2:], "input.messages", "input", "inputs", "content", "question_stem"),
        *("ctx", "sentence"),
    ),
    "answer": (*ANSWERS, "solution", "output", *LABELS, "targets", "answers.text"),
    "response": (
        *(*RESPONSES, "generated_solution", "r1_solution_1", "solution", "chosen", "answer"),
        *("target", "targets", "answers.text.0", "answers"),
    ),
    "chosen": ("chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "non_preferred_output"),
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
        self._text_field = ""
        self._is_transcript = False
        self.is_conversational = False
        """True if the prompt was given as messages, not as text."""
        for kind, name in columns.model_dump(exclude={"ignore"}, exclude_none=True).items():
            if not self.fields.has(name) and not self.fields.has(name.split(".")[0]):
                raise InputError(f"data.columns.{kind} names no field. {suggest(name, row)}")
            self.fields.reserve(name, kind)
        if media := next((name for name in MEDIA if decoded(self.fields.get(name))), ""):
            raise InputError(
                f"Galley trains on text, and the model would not see its '{media}'. "
                f"data.columns.ignore=[{media}] trains without that field."
            )
        replies = (self.fields.get(self._field(kind)) for kind in FIELDS if kind != "prompt")
        self._replies = {str(reply).strip() for reply in replies if is_text(reply)}
        self._parts = PromptParts(self.fields, columns, self._replies)

    @property
    def options(self) -> dict[str, str]:
        return self._parts.options

    @property
    def has_question(self) -> bool:
        field = self._field("prompt")
        is_given = self.fields.get(field) not in (None, "", [{"role": "user", "content": ""}])
        return is_given or bool(self._without_prompt_field())

    def question(self) -> tuple[list[Turn], Turn | None]:
        """Returns the prompt, and the assistant's turn that followed it, if there was one."""
        turns = self._without_prompt_field() or self._prompt(self._field("prompt"))
        last = turns.pop() if turns[-1].role == "assistant" and len(turns) > 1 else None
        return self._complete(as_context(turns)), last

    def answer(self, *, has_last_turn: bool) -> Any:
        """Returns the reference answer, or None."""
        field = self._field("answer")
        if self._parts.right_letter:
            self.fields.use(field, "answer")
            return self._parts.right_letter
        if not self._columns.answer:
            if self.options:
                if field in ("solution", "output") or self.fields.get(field) is None:
                    field = self.fields.first(LABELS) or field
            elif field in LABELS and (has_last_turn or self._is_unpaired_preference):
                return None  # such a label is about the response
        if self.fields.get(field) is None:
            return None
        return relabelled(self.fields.use(field, "answer"), self.options)

    def demonstration(self) -> list[Turn]:
        """Returns a conversation in which only the turns to learn from are `trained`."""
        columns, field, response = self._columns, self._field("prompt"), self._field("response")
        if not (columns.prompt or columns.response):
            names = CONVERSATIONS[:1] if response else CONVERSATIONS
            whole = (name for name in names if holds_messages(self.fields.get(name) or ""))
            field = next(whole, field)
        if not field and (turns := self._without_prompt_field()):
            return self._complete(turns)
        turns, is_whole = self._prompt(field), field in CONVERSATIONS
        # `answer` or `solution` beside a finished conversation is a note on it, not one more turn.
        goes_on = columns.response or (not is_whole and response in ("completion", "response"))
        is_finished = turns[-1].role == "assistant" and not goes_on
        if is_finished or (is_whole and self.fields.get(response) is None):
            self.fields.use(field, "conversation")
            return self._complete(turns)
        if self.options and not response:
            response = self.fields.first(LABELS)
        return self._complete(self._continued(turns, "response", response))

    def preference(self) -> tuple[list[Turn], list[Turn]]:
        """Returns two conversations, in which the turns that both share are not `trained`."""
        field = self._field("prompt")
        better = self._field("chosen") or self.fields.first(["response"])
        worse = self._field("rejected")
        chosen = self._whole_response(better, "chosen")
        rejected = self._whole_response(worse, "rejected")
        if not (chosen and rejected) or self.fields.get(field) is not None:
            prompt = self._prompt(field)
            if not better and prompt[-1].role == "assistant":  # it ends with the chosen answer
                chosen, prompt = prompt, prompt[:-1] or prompt
            else:
                chosen = self._continued(prompt, "chosen", better)
            rejected = self._continued(prompt, "rejected", worse)
        pairs = list(zip(chosen, rejected, strict=False))
        shared = next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs) - 1)
        if {turn.role for turn in (*pairs[shared], chosen[-1], rejected[-1])} != {"assistant"}:
            raise InputError(
                "'chosen' and 'rejected' must first differ in an assistant's turn and end in one."
            )
        context = as_context(chosen[:shared])
        return (
            self._complete(context + chosen[shared:]),
            self._complete(context + rejected[shared:]),
        )

    @property
    def _is_unpaired_preference(self) -> bool:
        return self.fields.has("completion") and isinstance(self.fields.get("label"), bool)

    def _complete(self, turns: list[Turn]) -> list[Turn]:
        return self._parts.complete(turns, self._text_field)

    def _without_prompt_field(self) -> list[Turn]:
        """Returns the conversation of a row that has no prompt beside it, or else no turns."""
        if self._field("prompt"):
            return []
        return self._whole_response(self._field("response") or "text", "conversation")

    def _prompt(self, field: str) -> list[Turn]:
        value = self._required(field, "prompt")
        if isinstance(value, str) and not holds_messages(value):
            if field in CONVERSATIONS and value.lstrip().startswith("[{"):
                return read_turns(value, field)
            transcript = parse_transcript(value)
            # A prompt may quote a dialogue. It is a conversation if it waits for the assistant.
            if transcript and not transcript[-1]["content"]:
                self._is_transcript = True
                return read_turns(transcript[:-1], field)
            if transcript and (field in CONVERSATIONS or value.startswith("<|im_start|>")):
                return read_turns(transcript, field)
            self._text_field = field_key(field)
            return [Turn("user", value)]
        self.is_conversational = True
        if field in CONVERSATIONS and is_texts(value):
            return alternating(value)
        return read_turns(value, field)

    def _whole_response(self, field: str, purpose: str) -> list[Turn]:
        """Returns the turns of a response that states its own prompt, and none of any other."""
        value = self.fields.get(field)
        if isinstance(value, str) and not holds_messages(value):
            value = parse_transcript(value)
        is_read = value and field != "answers" and holds_messages(value)
        turns = read_turns(value, field) if is_read else []
        if len(turns) < 2 or turns[0].role not in ("system", "user"):
            return []
        self.fields.use(field, purpose)
        return turns

    def _continued(self, prompt: list[Turn], kind: str, field: str) -> list[Turn]:
        """Puts a response after the prompt, whose own assistant turns are only context."""
        value = self._required(field, kind)
        if not (whole := self._whole_response(field, kind)):
            if prompt[-1].role == "assistant" and prompt[-1].content.strip() in self._replies:
                prompt = prompt[:-1]
            return as_context(prompt) + self._response(field, value)
        asked, said = _stripped(prompt), _stripped(whole[:-1])
        for count in range(min(len(asked), len(said)), 0, -1):
            if asked[-count:] == said[:count]:
                return as_context(prompt) + whole[count:]
        system = prompt[: prompt[0].role == "system" and whole[0].role != "system"]
        if asked[-1] in said:
            count = said.index(asked[-1]) + 1
            return as_context(system + whole[:count]) + whole[count:]
        if isinstance(value, str) and not self.is_conversational:  # the prompt asks for a dialogue
            return [*as_context(prompt), Turn("assistant", value)]
        if prompt[-1].role != "user" and said[0] not in asked:
            return as_context(prompt) + whole
        # The prompt's field holds some other text, such as a title or a flattened copy.
        self.fields.used.pop(self.fields.name(self._field("prompt")), None)
        self._text_field = ""
        return system + whole

    def _response(self, field: str, value: Any) -> list[Turn]:
        if field == "answers" and self.fields.has("tools") and not self._columns.response:
            return read_turns({"role": "tool_call", "content": value}, field)
        if holds_messages(value) or not is_text(value):
            return read_turns(value, field)
        if self.options and field_key(field) in ("answer", *LABELS):
            value = self._parts.right_letter or as_letter(value, self.options)
        return [Turn("assistant", as_last_turn(str(value)) if self._is_transcript else str(value))]

    def _required(self, field: str, kind: str) -> Any:
        if self.fields.get(field) is not None:
            return self.fields.use(field, kind)
        if empty := field or next(filter(self.fields.has, FIELDS[kind]), ""):
            raise InputError(f"the field '{self.fields.name(empty)}' is empty.")
        usual = [name for name in FIELDS[kind] if "." not in name]
        raise InputError(
            f"no field holds a {kind}. Expected one of {', '.join(usual)}; found "
            f"{', '.join(self._row) or 'no field'}. data.columns.{kind} names another."
        )

    def _field(self, kind: str) -> str:
        """Returns the name of the field that holds this kind of value, or else an empty name."""
        if mapped := getattr(self._columns, kind):
            return str(mapped)
        fields = self.fields
        if kind == "prompt":
            has_messages = holds_messages(fields.get("context"), strictly=True)
            return next(filter(fields.is_set, FIELDS[kind]), "context" * has_messages)
        # A blank or null cell is a fault of its row, not a reason to read another kind of column.
        field = next(filter(fields.has, FIELDS[kind]), "")
        synonyms = ANSWERS if kind == "answer" else RESPONSES
        return next(filter(fields.is_set, synonyms), field) if field in synonyms else field


def _stripped(turns: list[Turn]) -> list[Turn]:
    return [replace(turn, content=turn.content.strip()) for turn in turns]
