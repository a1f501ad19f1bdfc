"""What an algorithm is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from galley.cluster.group import WorkerGroup
from galley.data.encoding import Prompt
from galley.data.stream import PromptStream
from galley.model.critic import CriticModel
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.packing.batch import Sample
from galley.packing.log_probs import Cutoff
from galley.recipe import Recipe
from galley.rewards.scorer import Scorer
from galley.trainer.adaptation import Adaptation
from galley.trainer.backend import TrainerSpec
from galley.trainer.trainer import Trainer

Metrics = dict[str, float]
POLICY = "policy"


@dataclass(frozen=True)
class Answer:
    prompt: str
    response: str
    reward: float
    """NaN if the answer was left out."""
    stop_reason: str
    extra: dict[str, Any] = field(default_factory=dict)
    """The columns that a reward logged with TRL's `log_extra`."""


@dataclass(frozen=True)
class Report:
    metrics: Metrics
    answers: list[Answer] = field(default_factory=list)


@dataclass
class Job:
    recipe: Recipe
    source: SourceModel
    tokenizer: ChatTokenizer
    stream: PromptStream
    validation: list[Prompt]
    scorer: Scorer
    workers: WorkerGroup
    adaptation: Adaptation
    reference_file: Path | None = None
    """Where the starting model's log-probabilities may be kept."""
    saved_step: int = 0
    saved_data_position: int = 0
    """The step and the stream's position at the newest checkpoint, from which the run goes on."""
    trained_model: SourceModel | None = None
    """The policy to evaluate, if it is not `source`."""
    learns: bool = True
    """False when the job only evaluates, and needs no optimizer."""
    trainers: dict[str, Trainer] = field(default_factory=dict)

    @property
    def trained(self) -> dict[str, Trainer]:
        """By role: what a checkpoint holds."""
        return {role: trainer for role, trainer in self.trainers.items() if trainer.spec.optimizer}

    def start_trainer(self, role: str, *, frozen: bool = False) -> Trainer:
        source = self.trained_model if role == POLICY and self.trained_model else self.source
        return self._start(role, source, self.learns and not frozen)

    def start_critic(self) -> Trainer:
        return self._start("critic", CriticModel(self.source.folder), trainable=True)

    def _start(self, role: str, source: SourceModel, trainable: bool) -> Trainer:
        recipe, rollout = self.recipe, self.recipe.rollout
        spec = TrainerSpec(
            source,
            recipe.trainer,
            recipe.optimizer if trainable else None,
            rollout.temperature,
            recipe.model.router_aux_loss_coef,
            Cutoff(rollout.top_k, rollout.top_p) if rollout.top_k or rollout.top_p < 1 else None,
        )
        self.trainers[role] = Trainer(self.workers, role, spec)
        return self.trainers[role]


def samples_of(prompts: Sequence[Prompt]) -> list[Sample]:
    return [sample for prompt in prompts for sample in prompt.samples]


def token_count(samples: Sequence[Sample]) -> Metrics:
    """Each sample with its prompt, as other trainers count."""
    return {"train/tokens": sum(len(sample.prompt) + len(sample.response) for sample in samples)}


class Algorithm(Protocol):
    def step(self, step: int, lr: float) -> Report:
        """Steps count from 1."""
        ...

    def validate(self, step: int) -> Report:
        """Measures the policy as it is after `step` steps."""
        ...
