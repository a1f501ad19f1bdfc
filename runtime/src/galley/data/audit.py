"""Reads small data, and a sample of large data, so that its faults show before the first step."""

import logging
from collections.abc import Sequence

from galley.data.bad_rows import check_bad_share
from galley.data.encoding import Prompt
from galley.data.prompts import PromptSet, RowSummary
from galley.errors import InputError
from galley.recipe.validation import Validation

logger = logging.getLogger(__name__)


def audit(train: Sequence[PromptSet], validation: Sequence[PromptSet]) -> list[Prompt]:
    """Raises if too many rows are bad, warns of doubtful ones, and returns those to validate on."""
    prompts = [part.read(position) for part in validation for position in range(len(part))]
    validated = [part.summary(index) for part in validation for index in part.indices.tolist()]
    samples = [part.sample(with_first=True) for part in train]
    for part in (*train, *validation):
        _refuse_many_bad_rows(part)
    for part, sample in zip(train, samples, strict=True):
        if part.is_read_whole and not any(row.fits for row in sample if not row.problem):
            if problem := sample[0].problem:
                raise InputError(f"{problem}\n{part.source.name} has no row to train on.")
            raise InputError(f"Every training row of {part.name} is longer than {part.limits}.")

    first = [*train, *validation][0]
    trained = [row for sample in samples for row in sample]
    total = sum(map(len, train))
    among = f", among the {len(trained)} of {total} training rows read" * (len(trained) < total)
    if bad := [row.problem for row in trained + validated if row.problem]:
        logger.warning("Bad rows, which are skipped%s: %d.%s", among, len(bad), _lines(bad))
    _warn(
        [row for row in trained + validated if not row.fits],
        f"Rows longer than {first.limits}, which are left out{among}",
    )
    _warn(repeated(trained), f"Rows that repeat an earlier one{among}")
    if first.recipe.data.has_holdout:
        _warn(
            withheld(trained, first),
            f"Training rows that are left out since the holdout has their prompt{among}",
        )
    kept = [row for row in trained if row.prompt_hash not in first.withheld]
    if overlap := seen_in_training(validated, kept):
        partly = f" Only {len(trained)} of {total} training rows were compared." * bool(among)
        logger.warning(
            "Validation rows also in training: %s%d (%s).%s",
            *("at least " * bool(among), len(overlap), _places(overlap), partly),
        )
    usable = [prompt for prompt in prompts if prompt and first.fits(prompt)]
    if validation and not validated:
        is_small = all(len(part.rows) < 10 for part in train)
        reason = "fewer than 10 rows are too few" if is_small else "the prompts are too much alike"
        logger.warning("No validation: %s to hold one out.", reason)
    elif validation:
        _warn_of_partial_sets(validation, usable)
    return usable


def _warn_of_partial_sets(parts: Sequence[PromptSet], usable: Sequence[Prompt]) -> None:
    """Warns of a named set without rows, and of a benchmark that the default limit cuts short."""
    recipe, used = parts[0].recipe, {prompt.set_name for prompt in usable}
    for name in (name for name in recipe.data.named_sets if name not in used):
        logger.warning("The validation set %s has no usable row, so it is left out.", name)
    for part in (part for part in parts if recipe.data.sources_of_set(part.set_name)):
        is_default = recipe.for_validation[part.set_name].validation.rows == Validation().rows
        if is_default and len(part) < len(part.rows) and not part.source.is_task:
            logger.warning(
                "Validation uses %d of the %d rows of %s. Raise validation.rows to use them all.",
                *(len(part), len(part.rows), part.name),
            )


def repeated(rows: Sequence[RowSummary]) -> list[RowSummary]:
    first_seen = {row.row_hash: row for row in reversed(rows) if not row.problem}
    return [row for row in rows if not row.problem and first_seen[row.row_hash] is not row]


def withheld(trained: Sequence[RowSummary], part: PromptSet) -> list[RowSummary]:
    return [row for row in trained if not row.problem and row.prompt_hash in part.withheld]


def seen_in_training(
    validated: Sequence[RowSummary], trained: Sequence[RowSummary]
) -> list[RowSummary]:
    known = {row.prompt_hash for row in trained if not row.problem}
    return [row for row in validated if not row.problem and row.prompt_hash in known]


def _refuse_many_bad_rows(part: PromptSet) -> None:
    """Judges all the rows that were read of the part's source, in its holdout or not."""
    read = part.summaries
    if bad := [problem for _, row in sorted(read.items()) if (problem := row.problem)]:
        whole = len(read) == len(part.rows) or len(bad) == len(read)
        check_bad_share(len(bad), len(read), part.recipe.data.max_bad_fraction, bad[0], whole=whole)


def _warn(rows: Sequence[RowSummary], problem: str) -> None:
    if rows:
        logger.warning("%s: %d (%s).", problem, len(rows), _places(rows))


def _places(rows: Sequence[RowSummary]) -> str:
    return "; ".join(row.where for row in rows[:3]) + "; ..." * (len(rows) > 3)


def _lines(problems: Sequence[str]) -> str:
    return "".join(f"\n  {problem}" for problem in problems[:10]) + "\n  ..." * (len(problems) > 10)
