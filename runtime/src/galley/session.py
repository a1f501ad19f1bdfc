"""The Session, which is the public API that algorithms are written against, ours and users'."""

import logging
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor

from galley.data.encoding import Prompt
from galley.errors import InputError, suggest
from galley.packing.batch import Sample
from galley.processes import refuse_in_user_process
from galley.recipe import Recipe
from galley.rewards.loading import TrainerState
from galley.rollout.episode import Rollout
from galley.rollout.mismatch import log_prob_gaps, mismatch_metrics
from galley.rollout.weight_sync import WeightSync
from galley.run.loop import AlgorithmSteps
from galley.run.python_inputs import PythonInputs
from galley.run.reference import sample_key
from galley.run.resources import CRITIC, POLICY, REFERENCE, TEACHER, Resources
from galley.run.rollouts import Rollouts, sampling_params, set_name_of
from galley.run.step_log import Metrics, Split, StepLog, StepResult
from galley.run.teacher import teacher_log_probs
from galley.run.training_run import TrainingRun, TrainResult
from galley.run.validation import combine_sets, rows_by_set
from galley.sampler.base import Trajectory
from galley.seeds import derive_seed
from galley.trainer.batch_result import BatchResult
from galley.trainer.function_loss import SampleLoss, as_loss
from galley.trainer.loss import Loss
from galley.trainer.schedule import learning_rate
from galley.trainer.trainer import Trainer

logger = logging.getLogger(__name__)

StepFunction = Callable[["Session"], Mapping[str, Any] | None]
"""Does one training step or one validation with a session, and may return metrics to log."""


class Session:
    """Owns a run's folder, workers, models and rollouts. docs/api.md teaches its use.

    The workers start at the first call that needs them, from the newest checkpoint if there is one.
    """

    _step_log: StepLog | None = None
    _set_rows: list[Prompt] | None = None
    _has_unsaved_training = _has_warned = False

    def __init__(
        self,
        recipe: Recipe,
        *,
        data: Any = None,
        validation: Any = None,
        reward: Any = None,
        models: Collection[str] = (),
        fresh: bool = False,
    ) -> None:
        """Claims the run folder. `fresh` first renames an existing one.

        `data`, `validation` and `reward` take the place of the recipe's own. `models` adds a
        "reference" or a "critic" to the models that the recipe's algorithm needs.
        """
        refuse_in_user_process()
        if not isinstance(recipe, Recipe):
            raise TypeError(f"This takes a Recipe: write galley.load_recipe({recipe!r})")
        if isinstance(models, str) or not {*models} <= {REFERENCE, CRITIC}:
            raise InputError(f"models is a list of '{REFERENCE}' and '{CRITIC}', not {models!r}.")
        self._run = TrainingRun(recipe, PythonInputs(data, validation, reward), models, fresh=fresh)
        weakref.finalize(self, self._run.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the workers, and releases the run folder."""
        self._run.close()

    @property
    def recipe(self) -> Recipe:
        return self._run.recipe

    @property
    def step_number(self) -> int:
        """The training step that is under way, from 1. In a validation, the steps done so far."""
        return self._log.number

    @property
    def lr(self) -> float:
        """The learning rate that the recipe's schedule gives this step."""
        step, steps = max(self.step_number, 1), max(self.recipe.run.steps, 1)
        return learning_rate(self.recipe.optimizer, min(step, steps), steps)

    @property
    def validation_rows(self) -> list[Prompt]:
        """The held-out rows. In a validation, they are those of the set that is under way."""
        return list(self._set_rows or self._resources.inputs.validation)

    def next_rows(self, count: int | None = None) -> list[Prompt]:
        """Returns the next training rows: by default, as many as the recipe gives a step."""
        return self._resources.stream.take(self.recipe.rows_per_step if count is None else count)

    def sample(
        self, rows: Sequence[Prompt] | int | None = None, *, greedy: bool = False
    ) -> Rollout:
        """Samples a group of episodes for each row with the policy, and scores them.

        `rows` may be a count of training rows, and is by default as many as the recipe gives a
        step. Only those can be stale. `greedy` takes only the likeliest answer to each.
        """
        rollouts, log, recipe = self._rollouts, self._log, self.recipe
        rows = recipe.rows_per_step if rows is None else rows
        if (rows if isinstance(rows, int) else len(rows)) < 1:
            raise InputError("There are no rows to sample from.")
        started, training = time.perf_counter(), log.split == "train"
        if isinstance(rows, int) and training and not greedy:
            rollout, sync_seconds = rollouts.next_groups(rows, log.number)
        else:
            rollout, sync_seconds = self._sample_on_policy(rollouts, rows, greedy)
        seconds = time.perf_counter() - started
        log.add_rollout(rollout, rollouts.sync.version, seconds, sync_seconds)
        return rollout

    def sample_validation(self) -> Rollout:
        """Samples and scores `validation_rows` as the recipe's `validation` keys say.

        Every step has the same seeds, so that its result differs by the policy alone.
        """
        rollouts, rows, log = self._rollouts, self.validation_rows, self._log
        if not rows:
            raise InputError("There are no validation rows. Set data.validation.")
        name, started = set_name_of(rows), time.perf_counter()
        keys = self.recipe.for_validation[name]
        rollout, sync_seconds = rollouts.groups_of(
            rollouts.validation_players[name],
            rows,
            keys.rollout.samples_per_prompt,
            sampling_params(keys, self._resources.inputs.tokenizer.stop_ids),
            derive_seed(keys.run.seed, "validation"),
            self._trainer_state,
            training=False,
        )
        log.add_rollout(rollout, rollouts.sync.version, time.perf_counter() - started, sync_seconds)
        return rollout

    def log_advantages(self, samples: Sequence[Sample], advantages: Iterable[Any]) -> None:
        """Notes each sample's advantage for samples.jsonl: a number, or one for each token."""
        means = [torch.as_tensor(each, dtype=torch.float64).mean().item() for each in advantages]
        if len(means) != len(samples):
            raise InputError(f"There are {len(means)} advantages for {len(samples)} samples.")
        self._log.advantages |= zip(samples, means, strict=True)

    def is_on_policy(self, samples: Sequence[Sample]) -> bool:
        """Returns True if the policy's present weights drew every token of these samples."""
        return self._sync is not None and self._sync.is_on_policy(samples)

    def score(
        self, samples: Sequence[Sample], model: str = POLICY, *, whole_vocabulary: bool = False
    ) -> list[Tensor]:
        """Returns the log-probability of each sample's scored tokens, or the critic's values.

        `whole_vocabulary` leaves out the recipe's top-k and top-p, as the teacher always does.
        """
        if model == TEACHER:
            return teacher_log_probs(self._trainer(model), self._checked(samples))
        as_started = model == REFERENCE and self._resources.shares_reference
        result = self._trainer(POLICY if as_started else model).score(
            self._checked(samples), as_started=as_started, whole_vocabulary=whole_vocabulary
        )
        if not (whole_vocabulary and self.recipe.rollout.has_cutoff):  # unlike what was sampled
            self._observe(model, samples, result)
        return result.outputs

    def reference_log_probs(self, samples: Sequence[Sample]) -> list[float]:
        """Returns the log-probability of each whole sample under the starting model."""
        known, keys = (
            self._resources.reference_log_probs,
            list(map(sample_key, self._checked(samples))),
        )
        if all(key in known for key in keys):
            return [known[key] for key in keys]
        return [log_probs.sum().item() for log_probs in self.score(samples, REFERENCE)]

    def accumulate(
        self,
        samples: Sequence[Sample],
        loss: SampleLoss | Loss,
        targets: Iterable[Any] | None = None,
        model: str = POLICY,
    ) -> Metrics:
        """Adds a loss's gradient to the model's, and returns the sums of the loss's terms.

        A function is called as `loss(log_probs, target)` for each sample, on the ranks, and its
        results are added up. So it must normalise by itself, for the whole update.
        """
        trainer = self._trainer(model, to_train=True)
        result = trainer.accumulate(self._checked(samples), as_loss(loss, targets, len(samples)))
        self._observe(model, samples, result)
        self._log.add_loss(model, samples, result)
        return result.sums

    def step(self, model: str = POLICY, lr: float | None = None) -> float:
        """Clips and applies the accumulated gradient, clears it, and returns its norm."""
        lr = self.lr if lr is None else float(lr)
        trainer, sync = self._trainer(model, to_train=True), self._sync
        if model == POLICY and sync and sync.probe:  # as late as it can be, so that it seldom waits
            started = time.perf_counter()
            sync.probe.wait()
            self._log.add_wait(time.perf_counter() - started)
            self._log_mismatch(sync.probe.check())
        norm = trainer.step(lr)
        self._log.add_update(model, norm, lr)
        if model == POLICY and sync:
            sync.note_update()
        if model == POLICY and not self._log.is_in_run:
            self._step_log = StepLog("train", self.step_number + 1, pending=self._log.pending)
        return norm

    def run(
        self,
        train_step: StepFunction,
        validate: StepFunction | None = None,
        *,
        name: str | None = None,
    ) -> TrainResult:
        """Calls `train_step` for each step, and resumes, validates, logs, saves and exports.

        `name` is the algorithm's, and by default the function's. A run folder holds one algorithm.
        """
        if self._has_unsaved_training:
            raise InputError(
                "This session has trained outside run(), which no checkpoint could repeat. "
                "Close it, and call run() on a new one."
            )
        algorithm = AlgorithmSteps(
            name or getattr(train_step, "__name__", type(train_step).__name__),
            partial(self._perform, train_step, "train"),
            partial(self._validate, validate or default_validation),
        )
        return self._run.train(algorithm)

    @property
    def _resources(self) -> Resources:
        return self._run.resources

    @property
    def _rollouts(self) -> Rollouts:
        if not (rollouts := self._resources.rollouts):
            raise InputError("This recipe's algorithm has no rollouts, so there is no sampler.")
        return rollouts

    @property
    def _trainer_state(self) -> TrainerState:
        steps_done = self._log.number - (self._log.split == "train")
        return TrainerState(steps_done, self.recipe.run.steps, self._resources.stream.epochs)

    @property
    def _sync(self) -> WeightSync | None:
        return self._resources.rollouts.sync if self._resources.rollouts else None

    @property
    def _log(self) -> StepLog:
        if self._step_log is None:  # outside `run`, the step follows the newest checkpoint's
            self._resources  # noqa: B018 - this loads that checkpoint
            self._step_log = StepLog("train", self._run.progress.step + 1)
        return self._step_log

    def _sample_on_policy(
        self, rollouts: Rollouts, rows: Sequence[Prompt] | int, greedy: bool
    ) -> tuple[Rollout, float]:
        resources, log, recipe = self._resources, self._log, self.recipe
        if isinstance(rows, int):
            rows, place = self.next_rows(rows), ("rollout", resources.stream.position)
        else:
            place = (f"{log.split} rows {log.number}", len(log.rollouts))
        if not all(isinstance(row, Prompt) for row in rows):
            raise InputError("The rows to sample from come from next_rows() or validation_rows.")
        training = log.split == "train"
        if training and not greedy and recipe.rollout.max_staleness and not self._has_warned:
            logger.warning("rollout.max_staleness does not apply to rows that sample() is given.")
            self._has_warned = True
        return rollouts.groups_of(
            rollouts.player_of(rows),
            rows,
            1 if greedy else recipe.rollout.samples_per_prompt,
            sampling_params(recipe, resources.inputs.tokenizer.stop_ids, greedy=greedy),
            derive_seed(recipe.run.seed, *place),
            self._trainer_state,
            training=training,
        )

    def _validate(self, function: StepFunction, number: int) -> StepResult:
        """Calls an algorithm's validation once for each set, and puts the results together."""
        sets, results = rows_by_set(self._resources.inputs.validation), {}
        try:
            for name, self._set_rows in sets.items():
                results[name] = self._perform(function, "val", number)
        finally:
            self._set_rows = None
        return combine_sets(results, {name: len(rows) for name, rows in sets.items()})

    def _perform(self, function: StepFunction, split: Split, number: int) -> StepResult:
        """Calls one of an algorithm's functions, and returns all that is to be logged of it."""
        self._step_log = log = StepLog(split, number, is_in_run=True)
        try:
            returned = function(self)
        finally:
            self._step_log = None
        if log.pending:
            raise InputError(
                f"Step {number} left a gradient in the {', '.join(log.pending)}, and a checkpoint "
                "holds none. Call session.step() after session.accumulate()."
            )
        if self._sync:  # a save may follow
            self._sync.pause_for_trainer()
        scorer = self._resources.inputs.scorer
        return log.result(returned, scorer.lowest_reward, reward_is_optional=scorer.is_optional)

    def _trainer(self, model: str, *, to_train: bool = False) -> Trainer:
        """Returns a model's trainer, once the sampler has left the devices that they share."""
        resources = self._resources
        exists = model in resources.trainers or (model == REFERENCE and resources.shares_reference)
        if to_train and exists and model not in resources.trained:
            raise InputError(f"The {model} is frozen, so it cannot be trained.")
        if model not in resources.trainers:
            hints = {name: f"Pass models=['{name}']." for name in (REFERENCE, CRITIC)}
            hints[TEACHER] = "It needs a recipe with algorithm.teacher."
            hint = hints.get(model) or suggest(model, resources.trainers)
            raise InputError(f"This session has no model '{model}'. {hint}")
        self._has_unsaved_training |= to_train and not self._log.is_in_run
        if self._sync:
            self._sync.pause_for_trainer()
        return resources.trainers[model]

    def _checked(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        if not (isinstance(samples, Sequence) and all(isinstance(s, Sample) for s in samples)):
            raise InputError("Pass a list of samples, such as rollout.samples or a row's samples.")
        vocabulary = self._resources.trainers[POLICY].spec.source.text_config["vocab_size"]
        for index, sample in enumerate(samples):
            if problem := sample.problem(vocabulary):
                raise InputError(f"Sample {index} {problem}.")
        return samples

    def _observe(self, model: str, samples: Sequence[Sample], result: BatchResult) -> None:
        """Logs what the policy's first pass of a step shows: entropy, expert load and mismatch."""
        metrics = self._log.training_metrics
        if model == POLICY and samples and "train/entropy" not in metrics:
            metrics |= result.observations
            sync, dtype = self._sync, self._trainer(model).dtype
            if sync and sync.probe:
                sync.probe.add_fresh_tokens(samples, result.outputs, sync.version)
            elif self.is_on_policy(samples):
                gaps = log_prob_gaps(cast(list[Trajectory], samples), result.outputs)
                self._log_mismatch(mismatch_metrics(gaps, dtype))

    def _log_mismatch(self, metrics: Metrics) -> None:
        self._log.training_metrics |= metrics
        if metrics.get("train/mismatch_alarm") and not self._log.is_in_run:  # a run diagnoses it
            logger.warning(
                "Sampler and trainer disagree: train/token_mult_prob_error is %.4g. The sampler "
                "may hold stale weights, or compute the model differently.",
                metrics["train/token_mult_prob_error"],
            )


def default_validation(session: Session) -> Metrics | None:
    """Scores the policy's answers to the held-out prompts, or the likelihood of held-out ones."""
    if session.recipe.algorithm.needs.rollouts:
        session.sample_validation()
        return None
    rows = session.validation_rows
    log_probs = session.score([sample for row in rows for sample in row.samples])
    return {"val/loss": -torch.cat(log_probs).mean().item()}


class AttachedSession(Session):
    """A session on resources that the caller has started, with no run folder. It cannot `run`."""

    def __init__(self, resources: Resources) -> None:
        self._attached, self._step_log = resources, StepLog("train", 1)

    @property
    def recipe(self) -> Recipe:
        return self._attached.inputs.recipe

    @property
    def _resources(self) -> Resources:
        return self._attached

    def perform(self, function: StepFunction, split: Split, number: int) -> StepResult:
        """Calls one of an algorithm's functions as `run` would at that step."""
        if split == "val":
            result = self._validate(function, number)
        else:
            result = self._perform(function, split, number)
        self._step_log = StepLog("train", number + 1)
        return result
