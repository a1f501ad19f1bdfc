"""Starts what a session computes with: the workers, the models, the sampler and the buffer."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from galley.cluster.group import WorkerGroup
from galley.cluster.worker import Worker
from galley.data.stream import PromptStream
from galley.family import Quirk
from galley.model.critic import CriticModel
from galley.model.source import SourceModel
from galley.packing.log_probs import Cutoff
from galley.plan.adapter import Adapter
from galley.plan.dimensions import Dimensions
from galley.plan.fit import Fit
from galley.plan.placement import Placement
from galley.platform import Platform
from galley.recipe import Recipe
from galley.run.inputs import Inputs
from galley.run.rollouts import Rollouts, open_rollouts
from galley.trainer.adaptation import Adaptation, adapt
from galley.trainer.spec import TrainerSpec
from galley.trainer.trainer import Trainer
from galley.trainer.workers import start_workers

POLICY, REFERENCE, CRITIC, TEACHER = "policy", "reference", "critic", "teacher"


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

    @property
    def shares_reference(self) -> bool:
        """True if the reference is the policy's own trainer, with the adapter as it started."""
        return REFERENCE not in self.trainers and self.trainers[POLICY].spec.adapter is not None


@contextmanager
def open_workers(
    inputs: Inputs, here: Platform | None = None, run_folder: Path | None = None
) -> Iterator[tuple[WorkerGroup, Adaptation]]:
    """Starts the workers, and fits them to the model's family. `here` keeps them on this host."""
    recipe, source = inputs.recipe, inputs.source
    placement, teacher = Placement.of(recipe), inputs.teacher
    workers = start_workers(
        placement, recipe.trainer, source, here=here, run_folder=run_folder, teacher=teacher
    )
    with closing(workers):
        has_vllm = recipe.rollout.engine == "vllm"
        yield workers, adapt(workers, source, recipe.trainer.dtype, has_vllm, teacher)


def fit_on(
    workers: WorkerGroup, recipe: Recipe, source: SourceModel, teacher: TrainerSpec | None
) -> Fit:
    """Returns the recipe's plan for the smallest of the ranks' devices."""
    devices = workers.call("asking for the device", Worker.describe_device)
    device = min(devices, key=lambda own: own.memory_bytes).shared_by(recipe)
    sizes = Dimensions.of(teacher.source.family, teacher.source.text_config) if teacher else None
    return Fit(recipe, source.family, source.text_config, device, sizes)


def trainer_spec(
    recipe: Recipe, source: SourceModel, adapter: Adapter | None = None, *, frozen: bool = False
) -> TrainerSpec:
    rollout = recipe.rollout
    return TrainerSpec(
        source,
        recipe.trainer,
        None if frozen else recipe.optimizer,
        rollout.temperature,
        recipe.model.router_aux_loss_coef,
        Cutoff(rollout.top_k, rollout.top_p) if rollout.has_cutoff else None,
        adapter,
    )


def is_planned(recipe: Recipe, models: Collection[str]) -> bool:
    """True if the recipe's plan counts the memory of all these models, so that its room is real."""
    return set(models) <= set(recipe.algorithm.needs.models)


def training_specs(inputs: Inputs, models: Collection[str], fit: Fit) -> dict[str, TrainerSpec]:
    """Returns the specs of the policy, and of the `models` that are kept beside it."""
    recipe, source, adapter = inputs.recipe, inputs.source, inputs.adapter
    specs = {POLICY: trainer_spec(recipe, source, adapter)}
    own_routes = recipe.with_keys("trainer", routing_replay=False)
    if REFERENCE in models and not adapter:
        specs[REFERENCE] = trainer_spec(own_routes, source, frozen=True)
    if CRITIC in models:
        specs[CRITIC] = trainer_spec(own_routes, CriticModel(source.folder), adapter)
    if is_planned(recipe, models):
        specs = {role: replace(spec, unsharded=fit.unsharded) for role, spec in specs.items()}
    return specs | teacher_specs(inputs)


def teacher_specs(inputs: Inputs) -> dict[str, TrainerSpec]:
    """Returns the teacher's spec under its role, or nothing if there is no teacher."""
    return {TEACHER: inputs.teacher} if inputs.teacher else {}


@contextmanager
def open_resources(
    inputs: Inputs,
    workers: WorkerGroup,
    specs: Mapping[str, TrainerSpec],
    quirks: Sequence[Quirk],
    *,
    sampler_is_resident: bool = False,
) -> Iterator[Resources]:
    """Loads a model for each spec, and starts the sampler if the algorithm needs rollouts."""
    trainers = {role: Trainer(workers, role, spec) for role, spec in specs.items()}
    stream, rollouts = PromptStream(inputs.train, inputs.recipe.run.seed), None
    with ExitStack() as stack:
        if inputs.recipe.algorithm.needs.rollouts:
            policy, everyone = trainers[POLICY], list(trainers.values())
            starting = open_rollouts(
                inputs, stream, workers, policy, everyone, quirks, sampler_is_resident
            )
            rollouts = stack.enter_context(starting)
        yield Resources(inputs, stream, workers, trainers, rollouts)
