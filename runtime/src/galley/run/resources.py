"""Starts what a session computes with: the workers, the models, the sampler and the buffer."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from galley.cluster.group import WorkerGroup
from galley.data.stream import PromptStream
from galley.family import Quirk
from galley.model.critic import CriticModel
from galley.model.source import SourceModel
from galley.packing.log_probs import Cutoff
from galley.plan.placement import Placement
from galley.platform import Platform
from galley.recipe import Recipe
from galley.run.inputs import Inputs
from galley.run.rollouts import Rollouts, open_rollouts
from galley.trainer.adaptation import Adaptation, adapt
from galley.trainer.backend import TrainerSpec
from galley.trainer.trainer import Trainer
from galley.trainer.workers import start_workers

POLICY, REFERENCE, CRITIC = "policy", "reference", "critic"


@dataclass(frozen=True)
class Resources:
    inputs: Inputs
    stream: PromptStream
    workers: WorkerGroup
    trainers: dict[str, Trainer]
    """The trainer of each model, by its role."""
    rollouts: Rollouts | None = None
    """It is None if the algorithm needs no rollouts."""
    reference_log_probs: dict[str, float] = field(default_factory=dict)
    """The starting model's log-probabilities that were precomputed, by `sample_key`."""

    @property
    def trained(self) -> dict[str, Trainer]:
        """The trainers that have an optimizer, which are what a checkpoint holds."""
        return {role: trainer for role, trainer in self.trainers.items() if trainer.spec.optimizer}


@contextmanager
def open_workers(
    inputs: Inputs, here: Platform | None = None, run_folder: Path | None = None
) -> Iterator[tuple[WorkerGroup, Adaptation]]:
    """Starts the workers, and fits them to the model's family. `here` keeps them on this host."""
    recipe, source = inputs.recipe, inputs.source
    placement = Placement.of(recipe)
    workers = start_workers(placement, recipe.trainer, source, here=here, run_folder=run_folder)
    with closing(workers):
        yield workers, adapt(workers, source, recipe.trainer.dtype, recipe.rollout.engine == "vllm")


def trainer_spec(recipe: Recipe, source: SourceModel, *, frozen: bool = False) -> TrainerSpec:
    rollout = recipe.rollout
    return TrainerSpec(
        source,
        recipe.trainer,
        None if frozen else recipe.optimizer,
        rollout.temperature,
        recipe.model.router_aux_loss_coef,
        Cutoff(rollout.top_k, rollout.top_p) if rollout.top_k or rollout.top_p < 1 else None,
    )


def training_specs(inputs: Inputs, models: Collection[str]) -> dict[str, TrainerSpec]:
    """Returns the specs of the policy, and of the `models` that are kept beside it."""
    recipe, source = inputs.recipe, inputs.source
    specs = {POLICY: trainer_spec(recipe, source)}
    if REFERENCE in models:
        specs[REFERENCE] = trainer_spec(recipe, source, frozen=True)
    if CRITIC in models:
        specs[CRITIC] = trainer_spec(recipe, CriticModel(source.folder))
    return specs


@contextmanager
def open_resources(
    inputs: Inputs, workers: WorkerGroup, specs: Mapping[str, TrainerSpec], quirks: Sequence[Quirk]
) -> Iterator[Resources]:
    """Loads a model for each spec, and starts the sampler if the algorithm needs rollouts."""
    trainers = {role: Trainer(workers, role, spec) for role, spec in specs.items()}
    stream, rollouts = PromptStream(inputs.train, inputs.recipe.run.seed), None
    with ExitStack() as stack:
        if inputs.recipe.algorithm.needs.rollouts:
            policy, everyone = trainers[POLICY], list(trainers.values())
            starting = open_rollouts(inputs, stream, workers, policy, everyone, quirks)
            rollouts = stack.enter_context(starting)
        yield Resources(inputs, stream, workers, trainers, rollouts)
