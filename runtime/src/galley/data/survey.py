"""What a recipe's rows are like: lengths, repeats, overlap, and how their own answers score."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from galley.data.audit import WHOLE_UP_TO_ROWS, repeated, seen_in_training
from galley.data.encoding import Prompt
from galley.data.prompts import PromptSet, permutation

MOST_SCORED = 500


def survey(
    train: Sequence[PromptSet],
    validation: Sequence[PromptSet],
    score: Callable[[list[Prompt]], list[bool]],
) -> dict[str, Any]:
    """`score` says of each prompt whether its reference answer gets full marks."""
    trained = [
        part[position]
        for part in train
        for position in np.sort(permutation(len(part), "survey")[:WHOLE_UP_TO_ROWS])
    ]
    validated = [prompt for part in validation for prompt in part]
    found: dict[str, Any] = {
        "training rows": sum(map(len, train)),
        "rows read": len(trained),
        "validation rows": len(validated),
        "prompt tokens": _spread([len(prompt.tokens) for prompt in trained]),
    }
    if responses := [len(sample.response) for prompt in trained for sample in prompt.samples]:
        found["response tokens"] = _spread(responses)
    found |= {
        "too long": _listed(
            [prompt for prompt in trained + validated if not train[0].fits(prompt)]
        ),
        "repeats": _listed(repeated(trained)),
        "validation rows also in training": _listed(seen_in_training(validated, trained)),
    }
    answered = [p for p in trained if "answer" in p.row and not p.samples][:MOST_SCORED]
    if answered:
        failed = [p for p, correct in zip(answered, score(answered), strict=True) if not correct]
        found["reference answers scored"] = len(answered)
        found["reference answers without full marks"] = _listed(failed)
    return found


def _spread(lengths: list[int]) -> dict[str, int]:
    ranks = {"least": 0, "median": 50, "99%": 99, "most": 100}
    return {
        name: int(np.percentile(lengths, rank, method="higher")) for name, rank in ranks.items()
    }


def _listed(prompts: list[Prompt]) -> dict[str, Any]:
    return {"count": len(prompts)} | ({"first": prompts[0].where} if prompts else {})
