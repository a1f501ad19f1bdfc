"""What an algorithm is given, and what it gives back."""

from dataclasses import dataclass, field
from typing import Protocol

from galley.cluster.group import WorkerGroup
from galley.data.prompts import Prompt
from galley.data.stream import PromptStream
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.recipe import Recipe
from galley.rewards.scorer import Scorer
from galley.trainer.backend import TrainerSpec
from galley.trainer.driver import Trainer

Metrics = dict[str, float]
POLICY = "policy"


@dataclass(frozen=True)
class Answer:
    prompt: str
    response: str
    reward: float
    stop_reason: str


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
    learns: bool = True
    """False when the job only evaluates, and needs no optimizer."""
    trainers: dict[str, Trainer] = field(default_factory=dict)

    @property
    def trained(self) -> dict[str, Trainer]:
        """By role: what a checkpoint holds."""
        return {role: trainer for role, trainer in self.trainers.items() if trainer.spec.optimizer}

    def start_trainer(self, role: str, *, frozen: bool = False) -> Trainer:
        recipe = self.recipe
        optimizer = recipe.optimizer if self.learns and not frozen else None
        spec = TrainerSpec(
            self.source,
            recipe.trainer,
            optimizer,
            recipe.rollout.temperature,
            recipe.model.router_aux_loss_coef,
        )
        self.trainers[role] = Trainer(self.workers, role, spec)
        return self.trainers[role]


class Algorithm(Protocol):
    def step(self, step: int, lr: float) -> Report:
        """Steps count from 1."""
        ...

    def validate(self, step: int) -> Report:
        """Measures the policy as it is after `step` steps."""
        ...
