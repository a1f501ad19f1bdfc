"""Tells the user which fields of their rows are used, and which are left out."""

import logging
from collections.abc import Collection, Iterable

from galley.data.fields import Fields
from galley.data.messages import Turn
from galley.data.prompt_parts import PROMPT_PARTS, QUESTIONS
from galley.data.rows import field_key

logger = logging.getLogger(__name__)

MAX_NAMED = 40


class FieldReport:
    """Collects the use of fields over the rows of one source, and warns of each doubt once."""

    def __init__(self, ignored: Collection[str]) -> None:
        self._watched = PROMPT_PARTS - set(map(field_key, ignored))
        self._used: dict[str, str] = {}
        self._left_out: dict[str, None] = {}
        self._warnings: set[str] = set()
        self._was_described = False

    def add_fields(self, fields: Fields, turns: list[Turn], where: str) -> None:
        """Notes a row's fields, and warns of a part of a prompt that the `turns` do not hold."""
        self._used |= fields.used
        self.add_left_out(unused := fields.unused, where)
        for name in unused:
            if field_key(name) not in self._watched:
                continue
            if isinstance(value := fields.get(name), str):
                is_missing = not any(value.strip() in turn.content for turn in turns)
            else:
                is_missing = field_key(name) not in QUESTIONS
            if is_missing:
                self.warn_once(f"The field '{name}' is not shown to the model", where)

    def add_left_out(self, names: Iterable[str], where: str) -> None:
        for name in names:
            if name not in self._left_out and len(self._left_out) < MAX_NAMED:
                self._left_out[name] = None
                if self._was_described:  # large data is not read through at the start
                    self.warn_once(f"The field '{name}' is not shown to the model", where)

    def warn_once(self, warning: str, where: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning("%s (first at %s).", warning, where)

    def describe(self) -> str:
        """Returns a sentence on the rows so far. A field that only later rows have is warned of."""
        self._was_described = True
        uses = sorted(
            self._used.items(), key=lambda item: item[1] not in ("prompt", "conversation")
        )
        used = [name if name == use else f"{name} ({use})" for name, use in uses]
        left_out = [name + " (in some rows)" * (name in self._used) for name in self._left_out]
        if len(left_out) == MAX_NAMED:
            left_out.append("...")
        return (
            f"uses {', '.join(used) or 'no field'}; leaves out {', '.join(left_out) or 'nothing'}"
        )
