"""Reduces timeline.jsonl to the spans that the page draws, and each activity's total time."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from galley.errors import InputError
from galley.journal import read_journal

LANES = ("sampler", "trainer")


def read_timeline(path: Path, most_spans: int) -> dict[str, Any] | None:
    """Returns the totals of all steps, and the spans of as many of the last steps as fit."""
    if not (lines := read_journal(path)):
        return None
    totals: dict[str, dict[str, float]] = {lane: defaultdict(float) for lane in LANES}
    steps = []
    for line in reversed(lines):
        try:
            step = {"step": line["step"], "seconds": round(line["seconds"], 3)}
            for lane in LANES:
                spans = line.get(lane, ())
                for activity, start, end in spans:
                    totals[lane][activity] += end - start
                step[lane] = [(name, round(start, 3), round(end, 3)) for name, start, end in spans]
        except (KeyError, TypeError, ValueError):
            raise InputError(
                f"{path} is damaged at step {line['step']}. Mend that line, or delete it."
            ) from None
        most_spans -= sum(len(step[lane]) for lane in LANES)
        if most_spans >= 0:
            steps.append(step)
    return {
        "steps": steps[::-1],
        "logged_steps": len(lines),
        "seconds": sum(line["seconds"] for line in lines),
        "totals": {lane: seconds for lane, seconds in totals.items() if seconds},
    }
