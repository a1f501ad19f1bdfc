"""The training and validation rows of a recipe, tokenised as they are needed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from galley.data.encoding import Prompt, encode_row
from galley.data.layouts import known_fields
from galley.data.rows import Rows
from galley.data.sources import open_rows
from galley.data.tasks import TASKS
from galley.errors import InputError
from galley.model.tokenizer import ChatTokenizer
from galley.recipe import Recipe
from galley.recipe.algorithms import Offline
from galley.recipe.data import HOLDOUT, Source
from galley.seeds import derive_seed


@dataclass(frozen=True)
class PromptSet:
    source: Source
    rows: Rows
    indices: NDArray[np.int64]
    recipe: Recipe
    tokenizer: ChatTokenizer

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Prompt:
        index = int(self.indices[position])
        row, where = self.rows[index], self.rows.where(index)
        try:
            return encode_row(row, where, self.source.columns, self.recipe, self.tokenizer)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def __iter__(self) -> Iterator[Prompt]:
        return (self[position] for position in range(len(self)))

    def fits(self, prompt: Prompt) -> bool:
        longest_prompt, longest = self.recipe.data.max_prompt_tokens, self.recipe.longest_response
        # A later turn's prompt holds the earlier turns, which count as response.
        lengths = (len(s.prompt) + len(s.response) - len(prompt.tokens) for s in prompt.samples)
        return len(prompt.tokens) <= longest_prompt and all(length <= longest for length in lengths)

    @property
    def limits(self) -> str:
        limits = f"data.max_prompt_tokens={self.recipe.data.max_prompt_tokens}"
        if isinstance(self.recipe.algorithm, Offline):
            limits += f" or algorithm.max_response_tokens={self.recipe.longest_response}"
        return limits


def permutation(count: int, *label: int | str) -> NDArray[np.int64]:
    # RandomState, unlike Generator, promises the same numbers in every numpy version.
    return np.random.RandomState(derive_seed(*label) % 2**32).permutation(count)


def open_prompts(
    recipe: Recipe, tokenizer: ChatTokenizer
) -> tuple[list[PromptSet], list[PromptSet]]:
    """The parts of the training mixture, and those of the validation set."""
    data = recipe.data

    def opened(source: Source, *, held_out: bool) -> PromptSet:
        rows = open_rows(
            source.source,
            validation=held_out,
            known_fields=known_fields(source.columns),
            revisions=data.revisions,
        )
        return PromptSet(source, rows, np.arange(len(rows)), recipe, tokenizer)

    def some(whole: PromptSet, count: int) -> PromptSet:
        return replace(whole, indices=np.sort(permutation(len(whole), HOLDOUT)[:count]))

    train = [opened(source, held_out=False) for source in data.sources]
    if data.validation is None:
        return train, []
    if data.validation != HOLDOUT:
        source = Source(source=data.validation, columns=data.columns)
        return train, [some(opened(source, held_out=True), recipe.validation.rows)]
    share, validation = math.ceil(recipe.validation.rows / len(train)), []
    for index, part in enumerate(train):
        if part.source.source in TASKS:
            validation.append(some(opened(part.source, held_out=True), share))
        else:
            validation.append(some(part, min(share, len(part) // 10)))
            train[index] = replace(part, indices=np.delete(part.indices, validation[-1].indices))
    return train, validation
