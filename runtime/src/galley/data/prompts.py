"""Opens a recipe's training and validation rows, and tokenises them as they are needed."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from galley.data.bad_rows import BadRowLog
from galley.data.encoding import Prompt, RowEncoder
from galley.data.layouts import known_fields
from galley.data.rows import JoinedRows, Rows
from galley.data.sources import open_rows
from galley.data.tools import AgentTools
from galley.errors import InputError
from galley.model.tokenizer import ChatTokenizer
from galley.recipe import Recipe
from galley.recipe.data import Source
from galley.recipe.hub_names import HOLDOUT
from galley.seeds import derive_seed

# A start reads a small source whole. Of a larger one it reads the first rows and an even sample.
WHOLE_UP_TO_ROWS, FIRST_ROWS, SAMPLED_ROWS = 10_000, 200, 1000
# What a holdout may cost training, with the rows that repeat its prompts; and its first prompt.
MAX_WITHHELD, MAX_WITHHELD_FOR_ONE = 0.2, 0.5


@dataclass(frozen=True, slots=True)
class RowSummary:
    """Keeps what the checks need to know of a row, without the memory that its tokens take."""

    where: str
    problem: str | None = None
    """Why the row cannot be used, beginning with its place."""
    prompt_hash: int = 0
    row_hash: int = 0
    fits: bool = True


@dataclass(frozen=True)
class PromptSet:
    """Holds some rows of a source. A holdout and its training set differ in their `indices`."""

    source: Source
    rows: JoinedRows
    indices: NDArray[np.int64]
    """The rows that belong to this set, in rising order."""
    recipe: Recipe
    tokenizer: ChatTokenizer
    encoder: RowEncoder
    check: Callable[[Prompt], None] | None = None
    """Raises InputError for a row that the reward cannot use."""
    bad_rows: BadRowLog = field(default_factory=BadRowLog)
    withheld: frozenset[int] = frozenset()
    """The hashes of the holdout's prompts, which training skips."""
    summaries: dict[int, RowSummary] = field(default_factory=dict)
    set_name: str | None = None
    """The name of the validation set that these rows are, or are a part of."""

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Prompt:
        return self.encode(int(self.indices[position]))

    def __iter__(self) -> Iterator[Prompt]:
        return (self[position] for position in range(len(self)))

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def short_name(self) -> str:
        """The name without the folder that holds all the data, so that it survives a move."""
        paths = [path for _, path in self.recipe.data.local_paths if path.startswith("/")]
        root = os.path.commonpath([Path(path).parent for path in paths]) if paths else ""
        return ", ".join(name.removeprefix(f"{root}/") for name in self.source.names)

    def encode(self, index: int) -> Prompt:
        """Returns a row of the source as a prompt. Raises InputError for a bad row."""
        row, where = self.rows[index], self.rows.where(index)
        try:
            prompt = self.encoder.encode(row, where)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        prompt = replace(prompt, source=self.short_name, index=index, set_name=self.set_name)
        if self.check:
            self.check(prompt)
        return prompt

    def read(self, position: int) -> Prompt | None:
        """Returns the prompt at a position, or None for a bad row, and notes its summary."""
        return self._read(int(self.indices[position]))

    def summary(self, index: int) -> RowSummary:
        """Returns the summary of a row of the source, which is read only the first time."""
        if index not in self.summaries:
            self._read(index)
        return self.summaries[index]

    def _read(self, index: int) -> Prompt | None:
        try:
            prompt = self.encode(index)
        except InputError as error:
            self.summaries[index] = RowSummary(self.rows.where(index), str(error))
            return None
        self.summaries[index] = RowSummary(
            prompt.where, None, prompt.task_hash, hash(prompt.identity), self.fits(prompt)
        )
        return prompt

    @property
    def is_read_whole(self) -> bool:
        return len(self.rows) <= WHOLE_UP_TO_ROWS and not self.source.is_task

    def sample(self, *, with_first: bool = False) -> list[RowSummary]:
        """Reads all of a small set, or an even sample, and if asked the first rows too."""
        chosen = [] if self.source.is_task else sampled_rows(len(self.rows))
        if with_first or self.source.is_task:
            chosen += self.indices[:FIRST_ROWS].tolist()
        wanted = np.unique(chosen)
        places = np.searchsorted(self.indices, wanted).clip(max=len(self) - 1)
        return [self.summary(index) for index in wanted[self.indices[places] == wanted].tolist()]

    def withholds(self, prompt: Prompt) -> bool:
        """Returns True for a training row whose prompt is in the holdout."""
        return prompt.task_hash in self.withheld

    def fits(self, prompt: Prompt) -> bool:
        longest_prompt, longest = self.recipe.data.max_prompt_tokens, self.recipe.longest_response
        # A later turn's prompt holds the earlier turns, which count as response.
        lengths = (len(s.prompt) + len(s.response) - len(prompt.tokens) for s in prompt.samples)
        return len(prompt.tokens) <= longest_prompt and all(length <= longest for length in lengths)

    @property
    def limits(self) -> str:
        limits = f"data.max_prompt_tokens={self.recipe.data.max_prompt_tokens}"
        if not self.recipe.algorithm.needs.rollouts:
            limits += f" or algorithm.max_response_tokens={self.recipe.longest_response}"
        return limits


def sampled_rows(count: int) -> list[int]:
    """Returns the rows that a start reads and a resume compares: all of few, or an even sample."""
    size = count if count <= WHOLE_UP_TO_ROWS else SAMPLED_ROWS
    return [n * (count - 1) // max(size - 1, 1) for n in range(size)]


def permutation(count: int, *label: int | str) -> NDArray[np.int64]:
    # RandomState, unlike Generator, promises the same numbers in every numpy version.
    return np.random.RandomState(derive_seed(*label) % 2**32).permutation(count)


def open_prompts(
    recipe: Recipe,
    tokenizer: ChatTokenizer,
    check: Callable[[Prompt], None] | None = None,
    bad_rows_file: Path | None = None,
    tables: Mapping[str, Rows] | None = None,
    agent_tools: AgentTools | None = None,
    *,
    with_training: bool = True,
) -> tuple[list[PromptSet], list[PromptSet]]:
    """Opens the parts of the training mixture, and those of the validation set.

    `check` raises InputError for a row that the reward cannot use, which makes it a bad row.
    `tables` holds the rows that a program passed, by their name in the recipe.
    """
    recipe.data.require_python_tables(tables or (), with_training=with_training)
    data, bad_rows = recipe.data, BadRowLog(bad_rows_file)

    def opened(source: Source, *, held_out: bool) -> PromptSet:
        rows = open_rows(
            source.source,
            validation=held_out,
            known_fields=known_fields(source.columns),
            revisions=data.revisions,
            tables=tables,
        )
        indices = np.arange(len(rows))
        encoder = RowEncoder(source.columns, recipe, tokenizer, agent_tools)
        return PromptSet(source, rows, indices, recipe, tokenizer, encoder, check, bad_rows)

    def some(whole: PromptSet, count: int) -> PromptSet:
        return replace(whole, indices=np.sort(permutation(len(whole), HOLDOUT)[:count]))

    train = [opened(source, held_out=False) for source in data.sources if with_training]

    def holdout(rows: int) -> list[PromptSet]:
        share = math.ceil(rows / len(train))
        candidates = [
            some(opened(part.source, held_out=True), share)
            if part.source.is_task
            else some(part, min(share, len(part) // 10))
            for part in train
        ]
        if not all(part.source.is_task for part in train):  # a task's splits share no prompt
            train[:], candidates = _hold_out(train, candidates)
        return candidates

    def mixture(sources: Sequence[Source], rows: int) -> list[PromptSet]:
        total = sum(source.weight for source in sources)
        counts = [math.ceil(rows * (source.weight / total)) for source in sources]
        return list(map(some, (opened(source, held_out=True) for source in sources), counts))

    validation = []
    for name, keys in recipe.for_validation.items():
        sources, rows = data.sources_of_set(name), keys.validation.rows
        parts = mixture(sources, rows) if sources else holdout(rows)
        validation += [replace(part, set_name=name) for part in parts]
    return train, validation


def _hold_out(
    wholes: Sequence[PromptSet], candidates: Sequence[PromptSet]
) -> tuple[list[PromptSet], list[PromptSet]]:
    """Takes the candidates out of training, and with them every row that has one of their prompts.

    Those rows are skipped when they are drawn, so no source has to be read whole. Where prompts
    repeat so often that too little would be left to train on, fewer are held out.
    """
    samples = [whole.sample() for whole in wholes]
    counts = [Counter(row.prompt_hash for row in sample if not row.problem) for sample in samples]
    lost = [0] * len(wholes)
    withheld: set[int] = set()

    def take(row: RowSummary) -> bool:
        if row.problem or row.prompt_hash in withheld:
            return True
        for count, sample, so_far in zip(counts, samples, lost, strict=True):
            most = MAX_WITHHELD if so_far else MAX_WITHHELD_FOR_ONE
            if count[row.prompt_hash] and so_far + count[row.prompt_hash] > most * len(sample):
                return False
        withheld.add(row.prompt_hash)
        lost[:] = [n + count[row.prompt_hash] for n, count in zip(lost, counts, strict=True)]
        return True

    validation = [
        replace(part, indices=part.indices[[take(part.summary(i)) for i in part.indices.tolist()]])
        if len(part)
        else part
        for part in candidates
    ]
    train = [
        replace(
            whole,
            indices=np.delete(whole.indices, held.indices if held.rows is whole.rows else []),
            withheld=frozenset(withheld),
        )
        for whole, held in zip(wholes, validation, strict=True)
    ]
    return train, validation
