"""Writes timeline.jsonl, which says what the trainer and the sampler did during each step."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from galley.activities import Span
from galley.journal import append_to_journal
from galley.run.resources import Resources

MERGED_GAP = 0.005
"""Two spans of one activity are joined over a gap of less than this share of the step."""
DECIMALS = 4


class Timeline:
    """Collects the spans that the driver has measured around its calls. It calls no worker."""

    def __init__(self, resources: Resources, file: Path) -> None:
        self._file = file
        self._trainers = [trainer.activities for trainer in resources.trainers.values()]
        self._samplers = [resources.rollouts.sampler.activities] if resources.rollouts else []
        self._lanes: dict[str, list[Span]] = {"trainer": [], "sampler": []}
        self._start, self._start_time = time.perf_counter(), time.time()
        for activities in (*self._trainers, *self._samplers):
            activities.take()  # what came before the first step belongs to none

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Calls the generating and the scoring within the block `validation`."""
        self._collect()
        yield
        self._collect(renamed={"generate": "validation", "score": "validation"})

    def end_step(self, step: int) -> None:
        """Writes the line of all that has happened since the last step's end."""
        end, end_time = time.perf_counter(), time.time()
        self._collect()
        start, seconds = self._start, end - self._start
        lanes = {name: tidied(spans, start, end) for name, spans in self._lanes.items()}
        line = {"step": step, "start": round(self._start_time, DECIMALS)}
        append_to_journal(self._file, [line | {"seconds": round(seconds, DECIMALS)} | lanes])
        self._lanes = {name: [] for name in self._lanes}
        self._start, self._start_time = end, end_time

    def _collect(self, renamed: dict[str, str] | None = None) -> None:
        for lane, sources in (("trainer", self._trainers), ("sampler", self._samplers)):
            for activity, start, end in (span for source in sources for span in source.take()):
                self._lanes[lane].append(Span((renamed or {}).get(activity, activity), start, end))


def tidied(spans: Iterable[Span], start: float, end: float) -> list[Span]:
    """Returns the spans in seconds after `start`: in order, without overlaps or tiny gaps."""
    result: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        reached = result[-1].end if result else 0.0
        first = max(round(span.start - start, DECIMALS), reached)
        last = round(min(span.end, end) - start, DECIMALS)
        if last <= first:
            continue
        is_close = first - reached < MERGED_GAP * (end - start)
        if result and result[-1].activity == span.activity and is_close:
            first = result.pop().start
        result.append(Span(span.activity, first, last))
    return result
