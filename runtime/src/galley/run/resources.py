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
from galley.rollout.buffer import RolloutBuffer
from galley.rollout.weight_sync import WeightSync
from galley.run.agent import episode_limits, open_agent
from galley.run.inputs import Inputs
from galley.sampler.start import start_sampler
from galley.trainer.adaptation import Adaptation, adapt
from galley.trainer.backend import PARTS, TrainerSpec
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
    buffer: RolloutBuffer | None = None
    sync: WeightSync | None = None
    """This and `buffer` are None if the algorithm needs no rollouts."""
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
        yield workers, adapt(workers, source, recipe.trainer.dtype, bool(placement.replicas))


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
    recipe, tokenizer = inputs.recipe, inputs.tokenizer
    trainers = {role: Trainer(workers, role, spec) for role, spec in specs.items()}
    buffer = sync = None
    with ExitStack() as stack:
        if recipe.algorithm.needs.rollouts:
            has_own_weights = recipe.rollout.engine == "vllm" or workers.distributed
            if has_own_weights and recipe.rollout.placement == "colocated":
                for trainer in trainers.values():
                    trainer.offload(*PARTS)
            sampler = start_sampler(workers, trainers[POLICY], recipe, quirks)
            stack.callback(sampler.close)
            agent = stack.enter_context(open_agent(inputs, sampler.loop))
            limits = episode_limits(inputs)
            buffer = RolloutBuffer(agent, limits, sampler, workers.pool, inputs.scorer, tokenizer)
            sync = WeightSync(sampler, trainers[POLICY], list(trainers.values()))
        stream = PromptStream(inputs.train, recipe.run.seed)
        yield Resources(inputs, stream, workers, trainers, buffer, sync)
