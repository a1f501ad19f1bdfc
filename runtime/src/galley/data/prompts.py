"""The training and validation prompts of a recipe, tokenised as they are needed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from galley.data.layouts import prompt_messages
from galley.data.rows import Row, Rows
from galley.data.sources import open_rows
from galley.data.tasks import TASKS
from galley.errors import InputError
from galley.model.tokenizer import ChatTokenizer
from galley.recipe.schema import HOLDOUT, Data
from galley.seeds import derive_seed


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    question: str
    row: Row
    where: str
    opens_thinking: bool
    """The template left `<think>` open, so an answer is reasoning until it closes it."""


@dataclass(frozen=True)
class PromptSet:
    rows: Rows
    indices: NDArray[np.int64]
    settings: Data
    tokenizer: ChatTokenizer

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Prompt:
        index = int(self.indices[position])
        row, where = self.rows[index], self.rows.where(index)
        try:
            messages = prompt_messages(row, self.settings.system_prompt)
            text = self.tokenizer.render(messages)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        thinks = text.rstrip().endswith("<think>")
        return Prompt(self.tokenizer.encode(text), messages[-1]["content"], row, where, thinks)

    def __iter__(self) -> Iterator[Prompt]:
        return (self[position] for position in range(len(self)))

    def fits(self, prompt: Prompt) -> bool:
        return len(prompt.tokens) <= self.settings.max_prompt_tokens


def permutation(count: int, *label: int | str) -> NDArray[np.int64]:
    # RandomState, unlike Generator, promises the same numbers in every numpy version.
    return np.random.RandomState(derive_seed(*label) % 2**32).permutation(count)


def open_prompts(
    data: Data, tokenizer: ChatTokenizer, validation_rows: int
) -> tuple[PromptSet, PromptSet]:
    """The training set and the validation set, which may be empty."""
    train = open_rows(data.train, validation=False)
    trained = np.arange(len(train))
    source = data.train if data.validation == HOLDOUT and data.train in TASKS else data.validation
    if source is None:
        validation, validated = train, trained[:0]
    elif source == HOLDOUT:
        validation = train
        validated = permutation(len(train), HOLDOUT)[: min(validation_rows, len(train) // 10)]
        trained = np.delete(trained, validated)
    else:
        validation = open_rows(source, validation=True)
        validated = permutation(len(validation), HOLDOUT)[:validation_rows]
    return (
        PromptSet(train, trained, data, tokenizer),
        PromptSet(validation, np.sort(validated), data, tokenizer),
    )
