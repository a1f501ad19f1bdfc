"""Reads small data before the first step, so that its faults show at once."""

import logging
from collections.abc import Callable
from itertools import islice

from galley.data.prompts import Prompt, PromptSet
from galley.data.tasks import TASKS
from galley.errors import InputError

logger = logging.getLogger(__name__)

# Of larger data only a glance is taken; its other rows are checked as they come.
WHOLE_UP_TO_ROWS, GLANCE_ROWS = 10_000, 200


def audit(train: PromptSet, validation: PromptSet, check: Callable[[Prompt], None]) -> list[Prompt]:
    """Raises on a bad row and warns of doubtful ones. Returns the validation prompts that fit."""
    whole = len(train) <= WHOLE_UP_TO_ROWS and train.settings.train not in TASKS
    trained, validated = list(islice(train, None if whole else GLANCE_ROWS)), list(validation)
    for prompt in trained + validated:
        check(prompt)
    limit = f"data.max_prompt_tokens={train.settings.max_prompt_tokens}"
    if whole and not any(map(train.fits, trained)):
        shortest = min(len(prompt.tokens) for prompt in trained)
        raise InputError(f"Every training row is longer than {limit}; the shortest has {shortest}.")
    too_long = [prompt for prompt in trained + validated if not train.fits(prompt)]
    _warn(too_long, f"Rows longer than {limit}, which are left out")
    first_seen = {prompt.tokens: prompt for prompt in reversed(trained)}
    _warn(
        [p for p in trained if first_seen[p.tokens] is not p], "Rows that repeat an earlier prompt"
    )
    _warn([p for p in validated if p.tokens in first_seen], "Validation rows also in training")
    if train.settings.validation is not None and not validated:
        logger.warning("No validation: fewer than 10 rows are too few to hold one out.")
    return list(filter(validation.fits, validated))


def _warn(prompts: list[Prompt], problem: str) -> None:
    if prompts:
        places = "; ".join(prompt.where for prompt in prompts[:3]) + "; ..." * (len(prompts) > 3)
        logger.warning("%s: %d (%s).", problem, len(prompts), places)
