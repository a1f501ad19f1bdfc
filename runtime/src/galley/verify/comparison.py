"""One batch through a recipe's layout, and through transformers in one process."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from galley.algorithms.base import POLICY
from galley.algorithms.policy_loss import PolicyLoss, PolicyTarget
from galley.model.source import SourceModel
from galley.packing.batch import Sample
from galley.plan.layout import describe_layout
from galley.platform import Platform, detect_platform
from galley.platform.cpu import CpuPlatform
from galley.recipe import Recipe
from galley.run.job import open_source
from galley.trainer.backend import TrainerSpec
from galley.trainer.driver import Trainer
from galley.trainer.loss import Loss, Scores
from galley.trainer.workers import start_workers
from galley.verify.reference import (
    make_samples,
    plain_gradients,
    plain_model,
    plain_scores,
    relative_errors,
)
from galley.verify.stand_in import stand_in

LOG_PROB_TOLERANCE, GRADIENT_TOLERANCE = 2e-4, 1e-4
BFLOAT16_ALLOWANCE = 2.0


@dataclass(frozen=True)
class Check:
    name: str
    error: float
    limit: float
    where: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True)
class Verdict:
    setting: str
    checks: list[Check]
    kernels: dict[str, str]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


@dataclass(frozen=True)
class Computed:
    outputs: Tensor
    gradients: dict[str, Tensor]
    norm: float


def verify(recipe: Recipe) -> Verdict:
    recipe, platform = stand_in(recipe), detect_platform()
    devices, settings = recipe.cluster.devices, recipe.trainer
    if not platform.holds(devices):
        platform = CpuPlatform()
    dtype = platform.compute_dtype(settings.dtype)
    with TemporaryDirectory() as scratch:
        source = open_source(recipe, Path(scratch, "model"), revealing=True)
        samples = make_samples((1, 3, 65, 20), (1, 2, 30, 60), recipe.run.seed)
        loss = _loss(recipe, source, samples)
        exact = _in_transformers(recipe, source, samples, loss, torch.float32)
        ours = _in_layout(recipe, source, samples, loss, platform)
        checks = _checks(ours, exact, LOG_PROB_TOLERANCE, GRADIENT_TOLERANCE)
        if dtype != torch.float32:
            rounded = _checks(_in_transformers(recipe, source, samples, loss, dtype), exact, 0, 0)
            checks = _checks(
                ours, exact, *(BFLOAT16_ALLOWANCE * check.error for check in rounded[:2])
            )
        setting = (
            f"{recipe.algorithm.name.upper()}, {describe_layout(settings, devices)}, {devices} rank"
            f"{'s' * (devices > 1)} on {platform.name}, {str(dtype).removeprefix('torch.')}; "
            f"{source.describe()}"
        )
        return Verdict(setting, checks, {op: platform.kernels[op] for op in _operations(source)})


def _loss(recipe: Recipe, source: SourceModel, samples: Sequence[Sample]) -> Loss:
    """Off policy, so that every term of the recipe's loss has a gradient."""
    with torch.no_grad():
        scores = plain_scores(plain_model(source.folder), samples, recipe.rollout.temperature)
    generator = torch.Generator().manual_seed(recipe.run.seed)
    targets = []
    for log_probs in scores.outputs.float().split(list(scores.counts)):
        advantages, far, reference = torch.randn(3, len(log_probs), generator=generator)
        # Either well inside or well outside the clip, where rounding cannot change the side.
        targets.append(
            PolicyTarget(advantages, log_probs + far.round(), log_probs + 0.3 * reference)
        )
    return PolicyLoss(recipe.algorithm, targets, len(scores.outputs))


def _in_transformers(
    recipe: Recipe, source: SourceModel, samples: Sequence[Sample], loss: Loss, dtype: torch.dtype
) -> Computed:
    model = plain_model(source.folder, dtype)
    scores: Scores = plain_scores(model, samples, recipe.rollout.temperature)
    torch.autograd.backward(loss(scores)["loss"])
    gradients = {name: gradient.float() for name, gradient in plain_gradients(model).items()}
    norm = torch.nn.utils.get_total_norm(gradients.values()).item()
    return Computed(scores.outputs.detach(), gradients, norm)


def _in_layout(
    recipe: Recipe, source: SourceModel, samples: Sequence[Sample], loss: Loss, platform: Platform
) -> Computed:
    spec = TrainerSpec(source, recipe.trainer, recipe.optimizer, recipe.rollout.temperature)
    with closing(
        start_workers(platform, recipe.trainer, recipe.cluster.devices, source)
    ) as workers:
        trainer = Trainer(workers, POLICY, spec)
        outputs = torch.cat(trainer.accumulate(samples, loss).outputs)
        return Computed(outputs, trainer.gradients(), trainer.step(recipe.optimizer.lr))


def _checks(
    actual: Computed, exact: Computed, output_limit: float, gradient_limit: float
) -> list[Check]:
    errors = relative_errors(actual.gradients, exact.gradients)
    worst = max(errors, key=errors.__getitem__)
    return [
        Check(
            "log-probabilities", (actual.outputs - exact.outputs).abs().max().item(), output_limit
        ),
        Check("gradients", errors[worst], gradient_limit, worst),
        Check("gradient norm", abs(actual.norm / exact.norm - 1), gradient_limit),
    ]


def _operations(source: SourceModel) -> list[str]:
    marks = {
        "attention": "self_attn",
        "convolution": "conv1d",
        "delta rule": "A_log",
        "experts": "experts",
    }
    return [op for op, mark in marks.items() if any(mark in name for name in source.tensors)]
