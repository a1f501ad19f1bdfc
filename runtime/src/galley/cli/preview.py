"""Writes out a recipe's first rows as the model sees them, with the trained tokens marked."""

import re
from collections.abc import Iterator

import typer

from galley.data.encoding import Prompt
from galley.data.prompts import PromptSet
from galley.errors import InputError
from galley.model.tokenizer import ChatTokenizer
from galley.packing.batch import Sample
from galley.recipe import Recipe
from galley.run.folder import with_recorded_commits
from galley.run.samples import text_runs
from galley.run.survey import describe_fields, open_rows

# A terminal would obey these, and not show them.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def preview_rows(recipe: Recipe, count: int) -> Iterator[str]:
    """Yields a block of text for each row, and raises at the end if any of them was bad."""
    recipe = with_recorded_commits(recipe)
    train, validation, _ = open_rows(recipe)
    bad = 0
    # A named set may have columns and a reward of its own.
    named = [
        part for part in validation if part.set_name and recipe.data.sources_of_set(part.set_name)
    ]
    for part in (*train, *named):
        for position in range(min(count, len(part))):
            try:
                yield _show_prompt(part[position], part)
            except InputError as error:
                bad += 1
                yield _plain(f"--- Bad row: {error}\n")
        yield _plain(describe_fields(part))
    if bad:
        raise InputError(f"{bad} of these rows cannot be used.")


def _show_prompt(prompt: Prompt, part: PromptSet) -> str:
    tokenizer, heading = part.tokenizer, _plain(f"--- {prompt.where}")
    if part.set_name:
        heading += f", in the validation set {part.set_name}"
    if not part.fits(prompt):
        heading += f" (left out: it is longer than {part.limits})"
    elif part.withholds(prompt):
        heading += " (left out: its prompt is in the holdout)"
    if not prompt.samples:
        text = _plain(tokenizer.decode(prompt.tokens, special=True))
        answer = f"Reference answer: {prompt.row['answer']!r}\n" if "answer" in prompt.row else ""
        return f"{heading}: {len(prompt.tokens)} tokens\n{text}{_marked('...')}\n{answer}"
    names = [f", sample {number}" for number in range(1, len(prompt.samples) + 1)]
    if part.recipe.algorithm.needs.data == "preferences":
        names = [", chosen", ", rejected"]
    return "\n".join(
        f"{heading}{name * (len(names) > 1)}: {len(sample.prompt) + len(sample.response)} tokens, "
        f"{sample.scored_tokens} trained\n{_show_sample(sample, tokenizer)}\n"
        for name, sample in zip(names, prompt.samples, strict=True)
    )


def _show_sample(sample: Sample, tokenizer: ChatTokenizer) -> str:
    runs = text_runs(sample, tokenizer)
    return "".join(_marked(_plain(text)) if trained else _plain(text) for text, trained in runs)


def _marked(text: str) -> str:
    return typer.style(f"[[{text}]]", fg="green")


def _plain(text: str) -> str:
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
