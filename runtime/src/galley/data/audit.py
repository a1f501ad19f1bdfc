"""Reads small data before the first step, so that its faults show at once."""

import logging
from collections.abc import Callable, Sequence
from itertools import islice

from galley.data.encoding import Prompt
from galley.data.prompts import PromptSet
from galley.data.tasks import TASKS
from galley.errors import InputError

logger = logging.getLogger(__name__)

# Of larger data only a glance is taken; its other rows are checked as they come.
WHOLE_UP_TO_ROWS, GLANCE_ROWS = 10_000, 200


def audit(
    train: Sequence[PromptSet], validation: Sequence[PromptSet], check: Callable[[Prompt], None]
) -> list[Prompt]:
    """Raises on a bad row and warns of doubtful ones. Returns the validation prompts that fit."""
    trained = [prompt for part in train for prompt in _read(part)]
    validated = [prompt for part in validation for prompt in part]
    for prompt in trained + validated:
        check(prompt)
    fits, limits = train[0].fits, train[0].limits
    _warn(
        [p for p in trained + validated if not fits(p)],
        f"Rows longer than {limits}, which are left out",
    )
    _warn(repeated(trained), "Rows that repeat an earlier one")
    _warn(seen_in_training(validated, trained), "Validation rows also in training")
    if validation and not validated:
        logger.warning("No validation: fewer than 10 rows are too few to hold one out.")
    return list(filter(fits, validated))


def repeated(prompts: list[Prompt]) -> list[Prompt]:
    first_seen = {prompt.identity: prompt for prompt in reversed(prompts)}
    return [prompt for prompt in prompts if first_seen[prompt.identity] is not prompt]


def seen_in_training(validated: list[Prompt], trained: list[Prompt]) -> list[Prompt]:
    known = {prompt.tokens for prompt in trained}
    return [prompt for prompt in validated if prompt.tokens in known]


def _read(part: PromptSet) -> list[Prompt]:
    whole = len(part) <= WHOLE_UP_TO_ROWS and part.source.source not in TASKS
    prompts = list(islice(part, None if whole else GLANCE_ROWS))
    if whole and not any(map(part.fits, prompts)):
        raise InputError(
            f"Every training row of {part.source.source} is longer than {part.limits}."
        )
    return prompts


def _warn(prompts: list[Prompt], problem: str) -> None:
    if prompts:
        places = "; ".join(prompt.where for prompt in prompts[:3]) + "; ..." * (len(prompts) > 3)
        logger.warning("%s: %d (%s).", problem, len(prompts), places)
