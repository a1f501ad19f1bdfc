"""Counts the host waits, launches and collectives of the real trainer and sampler on a stand-in."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import galley
from galley.algorithms.losses import (
    LikelihoodLoss,
    PolicyLoss,
    PolicyTarget,
    PreferenceLoss,
    UpdateSize,
)
from galley.cluster.group import WorkerGroup
from galley.model.source import SourceModel
from galley.ops.verify.reference import with_planted_routes
from galley.packing.batch import Sample
from galley.plan.peft_folder import adapter_of
from galley.plan.placement import Placement
from galley.recipe import Recipe
from galley.run.inputs import open_source
from galley.run.resources import POLICY, fit_on, trainer_spec
from galley.sampler.base import SamplingParams
from galley.sampler.start import start_sampler
from galley.trainer.adaptation import adapt
from galley.trainer.loss import Loss
from galley.trainer.trainer import Trainer
from galley.trainer.workers import start_workers
from strict_device.tally import Tally, take_tally

PROMPT_TOKENS, RESPONSE_TOKENS = 40, (5, 7, 7, 9)
"""A micro-batch is one such prompt, which its responses share."""
MICROBATCH_TOKENS = PROMPT_TOKENS + sum(RESPONSE_TOKENS) - len(RESPONSE_TOKENS)
FEW_TOKENS, MANY_TOKENS = 6, 14
PARAMETERS_A_LAYER = 150_000


def recipe_of(name: str, layers: int, keys: Sequence[str] = ()) -> Recipe:
    model = [f"model.trim.layers={layers}", f"model.trim.params={layers * PARAMETERS_A_LAYER}"]
    microbatch = f"trainer.tokens_per_microbatch={MICROBATCH_TOKENS}"
    return galley.load_recipe(name, [*model, microbatch, *keys])


@contextmanager
def source_of(recipe: Recipe) -> Iterator[SourceModel]:
    with TemporaryDirectory() as scratch:
        yield open_source(recipe, Path(scratch, "model"))


@contextmanager
def workers_of(recipe: Recipe) -> Iterator[WorkerGroup]:
    """Starts the ranks of a recipe's layout. They can hold one model after another."""
    with (
        source_of(recipe) as source,
        closing(start_workers(Placement.of(recipe), recipe.trainer, source)) as workers,
    ):
        yield workers


def added(more: Tally, fewer: Tally, units: int) -> Tally:
    """Returns what each of the `units` adds by which two runs differ."""
    return Tally(
        *(
            Counter({key: (a[key] - b[key]) / units for key in a | b if a[key] != b[key]})
            for a, b in zip(more, fewer, strict=True)
        )
    )


@dataclass(frozen=True)
class Counted:
    """A trainer, whose calls return the counts of the rank that waited most."""

    recipe: Recipe
    workers: WorkerGroup
    trainer: Trainer

    def count(self, action: Callable[[], object]) -> Tally:
        self.workers.call("counting", take_tally)
        action()
        tallies = self.workers.call("counting", take_tally)
        return max(tallies, key=lambda tally: tally.waits.total())

    def accumulate(self, microbatches: int) -> Tally:
        """Counts the forward and backward passes of so many micro-batches on each rank."""
        samples = self.samples(microbatches)
        return self.count(lambda: self.trainer.accumulate(samples, self.loss(samples)))

    def step(self) -> Tally:
        return self.count(lambda: self.trainer.step(1e-6))

    def warm_up(self) -> None:
        """Makes an update, so that what a process does only once is not counted."""
        self.accumulate(1)
        self.step()

    def decoded_token(self) -> Tally:
        """Counts one more token for each of 8 samples, which are decoded together."""
        rollout, prompts = self.recipe.rollout, [range(1, 10), range(2, 13)]
        sampler = start_sampler(self.workers, self.trainer, self.recipe, is_resident=True)
        with closing(sampler):
            sampler.wake_weights()
            sampler.load_weights(0)
            sampler.wake_cache()

            def generate(tokens: int) -> Tally:
                cutoff = {"top_k": rollout.top_k, "top_p": rollout.top_p}
                params = SamplingParams(tokens, frozenset(), **cutoff)
                return self.count(lambda: sampler.generate(prompts, params, 4))

            generate(MANY_TOKENS)
            return added(generate(MANY_TOKENS), generate(FEW_TOKENS), MANY_TOKENS - FEW_TOKENS)

    def samples(self, microbatches: int) -> list[Sample]:
        settings, has_cutoff = self.recipe.trainer, self.recipe.rollout.has_cutoff
        data_ranks = self.workers.size // (settings.tp * settings.pp * settings.cp)
        samples = [
            Sample(
                prompt=tuple(range(first, first + PROMPT_TOKENS)),
                response=np.arange(length) + 10 * number,
                loss_mask=np.ones(length, bool),
                support=np.arange(length) + 2 if has_cutoff else None,
            )
            for first in range(microbatches * data_ranks)
            for number, length in enumerate(RESPONSE_TOKENS)
        ]
        config = self.trainer.spec.source.text_config
        return with_planted_routes(samples, config) if settings.routing_replay else samples

    def loss(self, samples: Sequence[Sample]) -> Loss:
        algorithm, tokens = self.recipe.algorithm, sum(s.scored_tokens for s in samples)
        if algorithm.needs.data == "demonstrations":
            return LikelihoodLoss([None] * len(samples), tokens)
        if algorithm.needs.data == "preferences":
            return PreferenceLoss([-5.0] * len(samples), algorithm, len(samples) // 2)
        rows = [torch.full((sample.scored_tokens,), -5.0) for sample in samples]
        targets = [PolicyTarget(row / 5, row - 0.1, row - 0.2, row - 0.3) for row in rows]
        return PolicyLoss(targets, algorithm, UpdateSize(tokens, len(samples), 16))


@contextmanager
def counted(recipe: Recipe, workers: WorkerGroup, *, has_room: bool = True) -> Iterator[Counted]:
    """Loads the model. Without `has_room`, FSDP2 keeps nothing whole between micro-batches."""
    with source_of(recipe) as source:
        adapt(workers, source, recipe.trainer.dtype)
        spec = trainer_spec(recipe, source, adapter_of(recipe, source.family, source.text_config))
        if has_room:
            spec = replace(spec, unsharded=fit_on(workers, recipe, source, None).unsharded)
        yield Counted(recipe, workers, Trainer(workers, POLICY, spec))
