"""Parses and evaluates conditions on metrics, such as `mean(train/gen_kl_error) < 0.002`."""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Self

from galley.errors import InputError, suggest

SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "mean": fmean,
    "median": median,
    "min": min,
    "max": max,
    "first": operator.itemgetter(0),
    "last": operator.itemgetter(-1),
}
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
FORM = re.compile(rf"(\w+)\s*\(\s*([\w/.-]+)\s*\)\s*([<>]=?)\s*({NUMBER})", re.ASCII)


@dataclass(frozen=True)
class Check:
    summary: str
    metric: str
    comparison: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := FORM.fullmatch(text.strip())) or not math.isfinite(float(match[4])):
            raise InputError(f"{text!r:.80} is not a check. Write one as mean(train/reward) > 0.5.")
        if match[1] not in SUMMARIES:
            raise InputError(f"There is no summary '{match[1]}'. {suggest(match[1], SUMMARIES)}")
        return cls(match[1], match[2], match[3], float(match[4]))

    def __str__(self) -> str:
        return f"{self.summary}({self.metric}) {self.comparison} {self.bound!r}"

    def judge(self, steps: Sequence[Mapping[str, float]]) -> tuple[bool, str]:
        """Returns whether the check holds, and a description of what was found."""
        values = [step[self.metric] for step in steps if self.metric in step]
        if not values:
            return False, "the metric is missing"
        if not all(map(math.isfinite, values)):
            return False, "a value is not finite"
        value = SUMMARIES[self.summary](values)
        return COMPARISONS[self.comparison](value, self.bound), f"it is {value:.6g}"
