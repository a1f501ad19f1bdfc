"""Finds the conversation in a row."""

from typing import Any

from galley.data.rows import Row
from galley.errors import InputError

PROMPT_FIELDS = ("prompt", "question", "problem")


def prompt_messages(row: Row, system_prompt: str | None) -> list[dict[str, Any]]:
    field = next((name for name in PROMPT_FIELDS if row.get(name) is not None), None)
    if field is None:
        raise InputError(
            f"no field holds a prompt. Expected one of {', '.join(PROMPT_FIELDS)}; "
            f"found {', '.join(row) or 'no field'}."
        )
    messages = _as_messages(row[field], field)
    if system_prompt and messages[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *messages]
    return messages


def _as_messages(value: Any, field: str) -> list[dict[str, Any]]:
    if isinstance(value, str) and value.strip():
        return [{"role": "user", "content": value}]
    if isinstance(value, list) and value and all(map(_is_message, value)):
        return value
    raise InputError(
        f"the field '{field}' must be text, or a list of messages with 'role' and 'content', "
        f"not {value!r:.80}."
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(k), str) for k in ("role", "content")
    )
