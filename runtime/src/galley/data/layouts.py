"""Finds prompt, answer and responses in a row, in the usual layouts or by a column mapping."""

from dataclasses import dataclass
from typing import Any

from galley.data.rows import Row, field_key
from galley.errors import InputError, suggest
from galley.recipe.columns import Columns

Messages = list[dict[str, Any]]

FIELDS = {
    "prompt": ("prompt", "question", "problem", "instruction", "messages", "conversations"),
    "answer": (
        "reward_model.ground_truth",
        "answer",
        "expected_answer",
        "final_answer",
        "ground_truth",
        "solution",
        "output",
    ),
    "response": (
        "completion",
        "response",
        "output",
        "generated_solution",
        "r1_solution_1",
        "solution",
        "chosen",
        "answer",
    ),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}
SPEAKERS = {"human": "user", "gpt": "assistant"}


def known_fields(columns: Columns) -> set[str]:
    mapped = filter(None, columns.model_dump().values())
    return {*map(field_key, mapped), *(name for names in FIELDS.values() for name in names)}


@dataclass(frozen=True)
class Layout:
    row: Row
    columns: Columns

    def question(self) -> tuple[Messages, Any]:
        """The prompt, and the reference answer if there is one."""
        messages = self._prompt()
        answer = self._find("answer")[1]
        if messages[-1]["role"] == "assistant" and len(messages) > 1:
            return messages[:-1], messages[-1]["content"] if answer is None else answer
        return messages, answer

    def demonstration(self) -> Messages:
        whole = self._lookup("messages")
        if whole and not (self.columns.prompt or self.columns.response):
            messages = _as_messages("messages", whole, "user")
        else:
            messages = self._prompt()
        if any(message["role"] == "assistant" for message in messages[-1:]):
            return messages
        if whole and self._find("response")[1] is None:
            return messages
        return _continued(messages, self._messages("response", "assistant"))

    def preference(self) -> tuple[Messages, Messages]:
        """Two whole conversations that differ in their last turn."""
        chosen, rejected = (self._messages(kind, "assistant") for kind in ("chosen", "rejected"))
        if len(chosen) == 1 or len(rejected) == 1:
            prompt = self._prompt()
            chosen, rejected = _continued(prompt, chosen), _continued(prompt, rejected)
        if chosen[:-1] != rejected[:-1] or {chosen[-1]["role"], rejected[-1]["role"]} != {
            "assistant"
        }:
            raise InputError("'chosen' and 'rejected' must differ in a last assistant turn alone.")
        return chosen, rejected

    def _prompt(self) -> Messages:
        field, _ = self._find("prompt")
        messages = self._messages("prompt", "user")
        if field == "instruction" and (detail := self._lookup("input")) is not None:
            messages = [{"role": "user", "content": f"{messages[0]['content']}\n\n{detail}"}]
        system = self._lookup("system")
        return with_system(messages, system) if isinstance(system, str) else messages

    def _messages(self, kind: str, role: str) -> Messages:
        field, value = self._find(kind)
        if value is not None:
            return _as_messages(field, value, role)
        if empty := [
            name for name in self.row if field_key(name) in (field_key(field), *FIELDS[kind])
        ]:
            raise InputError(f"the field '{empty[0]}' is empty.")
        raise InputError(
            f"no field holds a {kind}. Expected one of {', '.join(FIELDS[kind])}; found "
            f"{', '.join(self.row) or 'no field'}. data.columns.{kind} names another."
        )

    def _find(self, kind: str) -> tuple[str, Any]:
        if mapped := getattr(self.columns, kind):
            if not {field_key(mapped), field_key(mapped).split(".")[0]} & set(
                map(field_key, self.row)
            ):
                raise InputError(f"data.columns.{kind} names no field. {suggest(mapped, self.row)}")
            return mapped, self._lookup(mapped)
        # A blank cell is a fault of its row, not a reason to read another column.
        name = next((name for name in FIELDS[kind] if self._raw(name) is not None), "")
        return name, self._lookup(name) if name else None

    def _lookup(self, path: str) -> Any:
        """None where the field is missing or blank."""
        value = self._raw(path)
        return None if isinstance(value, str) and not value.strip() else value

    def _raw(self, path: str) -> Any:
        """A dot leads into a nested object."""
        value: Any = self.row
        is_literal = field_key(path) in map(field_key, self.row)
        for name in [path] if is_literal else path.split("."):
            fields = value.items() if isinstance(value, dict) else ()
            value = next((v for key, v in fields if field_key(key) == field_key(name)), None)
        return value


def with_system(messages: Messages, system_prompt: str | None) -> Messages:
    if system_prompt and messages[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *messages]
    return messages


def _continued(prompt: Messages, response: Messages) -> Messages:
    """A response may be the last turn, or the whole conversation again."""
    return (
        response if len(response) > 1 and response[0]["role"] != "assistant" else prompt + response
    )


def _as_messages(field: str, value: Any, role: str) -> Messages:
    if isinstance(value, str) or (role == "assistant" and type(value) in (int, float)):
        return [{"role": role, "content": str(value)}]
    turns = [value] if isinstance(value, dict) else value
    if isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns):
        messages = [_as_message(turn) for turn in turns]
        if all(
            isinstance(message.get(key), str) for message in messages for key in ("role", "content")
        ):
            return messages
    raise InputError(
        f"the field '{field}' must be text, or a list of messages with 'role' and 'content', "
        f"not {value!r:.80}."
    )


def _as_message(turn: dict[str, Any]) -> dict[str, Any]:
    if "from" in turn:  # ShareGPT's spelling
        return {"role": SPEAKERS.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}
    return {key: value for key, value in turn.items() if value is not None}
