"""Measures a recipe's rows: their lengths, faults, repeats, overlap and reference scores."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from galley.data.audit import repeated, seen_in_training, withheld
from galley.data.encoding import Prompt
from galley.data.epochs import with_steps
from galley.data.prompts import PromptSet, RowSummary, permutation

MAX_READ, MAX_SCORED = 100_000, 500


def survey(
    train: Sequence[PromptSet],
    validation: Sequence[PromptSet],
    score: Callable[[list[Prompt]], list[bool]] | None,
) -> dict[str, Any]:
    """Reads the rows and counts what is wrong with them.

    `score` says of each prompt whether its reference answer gets full marks.
    """
    trained: list[RowSummary] = []
    answered: list[Prompt] = []
    prompt_tokens, response_tokens = [], []
    for part in train:
        for position in np.sort(permutation(len(part), "survey")[:MAX_READ]).tolist():
            if prompt := part.read(position):
                prompt_tokens.append(len(prompt.tokens))
                response_tokens += [len(sample.response) for sample in prompt.samples]
                if "answer" in prompt.row and not prompt.samples and len(answered) < MAX_SCORED:
                    answered.append(prompt)
            trained.append(part.summary(int(part.indices[position])))
    validated = [part.summary(index) for part in validation for index in part.indices.tolist()]
    total, recipe = sum(map(len, train)), train[0].recipe
    found: dict[str, Any] = {
        "training rows": total,
        "rows read": len(trained),
        "validation rows": len(validated),
    }
    if names := recipe.data.named_sets:
        found["validation sets"] = {
            name: sum(len(part) for part in validation if part.set_name == name) for name in names
        }
    if recipe.run.epochs:
        found["steps"] = with_steps(recipe, train).run.steps
    for name, lengths in (("prompt tokens", prompt_tokens), ("response tokens", response_tokens)):
        if lengths:
            found[name] = _spread(lengths)

    left_out = withheld(trained, train[0])
    kept = [row for row in trained if row.prompt_hash not in train[0].withheld]
    counted = {
        "bad rows": [row for row in trained + validated if row.problem],
        "too long": [row for row in trained + validated if not row.fits],
        "repeats": repeated(trained),
        **({"left out for the holdout": left_out} if left_out else {}),
        "validation rows also in training": seen_in_training(validated, kept),
    }
    partly = {"among": f"{len(trained)} of {total} training rows"} if len(trained) < total else {}
    for name, rows in counted.items():
        found[name] = _listed([row.problem or row.where for row in rows]) | partly
    if answered and score:
        failed = [p for p, correct in zip(answered, score(answered), strict=True) if not correct]
        found["reference answers scored"] = len(answered)
        found["reference answers without full marks"] = _listed([p.where for p in failed])
    return found


def _spread(lengths: list[int]) -> dict[str, int]:
    ranks = {"least": 0, "median": 50, "99%": 99, "most": 100}
    return {
        name: int(np.percentile(lengths, rank, method="higher")) for name, rank in ranks.items()
    }


def _listed(places: list[str]) -> dict[str, Any]:
    return {"count": len(places)} | ({"first": places[0]} if places else {})
