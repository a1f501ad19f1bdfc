"""Runs one batch in a recipe's layout and in plain transformers, and compares the results."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from galley.cluster.group import WorkerGroup
from galley.ops.verify.cases import Case, cases, revealing_adapter
from galley.ops.verify.reference import (
    adapter_gradients,
    largest,
    plain_gradients,
    plain_model_of,
    plain_scores,
    relative_errors,
    root_mean_square,
)
from galley.ops.verify.scaled_down import scaled_down, without_ray, without_vllm
from galley.packing.batch import Sample
from galley.plan.adapter import Adapter
from galley.plan.layout import describe_layout
from galley.plan.placement import Placement
from galley.plan.unsharded import Unsharded
from galley.platform import detect_platform
from galley.platform.cpu import CpuPlatform
from galley.recipe import Recipe
from galley.run.inputs import open_source
from galley.run.resources import fit_on
from galley.run.teacher import open_teacher
from galley.trainer.adaptation import adapt
from galley.trainer.spec import TrainerSpec
from galley.trainer.trainer import Trainer
from galley.trainer.workers import start_workers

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
    recipe, platform = without_ray(without_vllm(scaled_down(recipe))), detect_platform()
    devices, settings = recipe.cluster.devices, recipe.trainer
    if not platform.holds(devices):
        platform = CpuPlatform()
    dtype = platform.compute_dtype(settings.dtype)
    with TemporaryDirectory() as scratch:
        source = open_source(recipe, Path(scratch, "model"), revealing=True)
        adapter, teacher = revealing_adapter(recipe, source, Path(scratch, "adapter")), None
        if of_teacher := recipe.for_teacher:
            teacher = open_teacher(of_teacher, source, Path(scratch, "teacher"), revealing=True)
        checks, placement = [], Placement.of(recipe)
        workers = start_workers(placement, settings, source, here=platform, teacher=teacher)
        with closing(workers):
            kernels = adapt(workers, source, settings.dtype, teacher=teacher).kernels
            unsharded = fit_on(workers, recipe, source, teacher).unsharded
            for case in (all_cases := cases(recipe, source, adapter)):
                exact = _in_transformers(recipe, case, adapter, torch.float32)
                actual = _in_layout(recipe, case, adapter, workers, unsharded)
                if dtype == torch.float32:
                    checks += _float32_checks(case, actual, exact)
                else:
                    rounded = _in_transformers(recipe, case, adapter, dtype)
                    checks += _bfloat16_checks(case, actual, exact, rounded)
            if teacher:
                scorer = Trainer(workers, "teacher", teacher)
                checks.append(_teacher_check(scorer, all_cases[0].samples))
        setting = (
            f"{recipe.algorithm.name.upper()}, {describe_layout(settings, devices)}, {devices} rank"
            f"{'s' * (devices > 1)} on {platform.name}, {str(dtype).removeprefix('torch.')}; "
            f"{source.describe()}"
        )
        return Verdict(setting, checks, kernels)


def _in_transformers(
    recipe: Recipe, case: Case, adapter: Adapter | None, dtype: torch.dtype
) -> Computed:
    model = plain_model_of(case.source, dtype, adapter)
    scores = plain_scores(model, case.samples, recipe.rollout.temperature)
    torch.autograd.backward(case.loss(scores)["loss"])
    gradients = {name: gradient.float() for name, gradient in plain_gradients(model).items()}
    if adapter:
        gradients = adapter_gradients(case.source, adapter, gradients)
    norm = torch.nn.utils.get_total_norm(gradients.values()).item()
    return Computed(scores.outputs.detach(), gradients, norm)


def _in_layout(
    recipe: Recipe, case: Case, adapter: Adapter | None, workers: WorkerGroup, unsharded: Unsharded
) -> Computed:
    temperature = recipe.rollout.temperature
    spec = TrainerSpec(case.source, recipe.trainer, recipe.optimizer, temperature, adapter=adapter)
    trainer = Trainer(workers, case.role, replace(spec, unsharded=unsharded))
    outputs = torch.cat(trainer.accumulate(case.samples, case.loss).outputs)
    return Computed(outputs, trainer.gradients(), trainer.step(recipe.optimizer.lr))


@torch.no_grad()
def _teacher_check(teacher: Trainer, samples: list[Sample]) -> Check:
    spec, samples = teacher.spec, [replace(sample, routes=None) for sample in samples]

    def in_transformers(dtype: torch.dtype) -> Tensor:
        model = plain_model_of(spec.source, dtype)
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight[: spec.vocabulary])
        return plain_scores(model, samples, spec.temperature).outputs

    exact, rounded = in_transformers(torch.float32), in_transformers(teacher.dtype)
    limit = BFLOAT16_ALLOWANCE * largest(rounded - exact).item()
    error = largest(torch.cat(teacher.score(samples).outputs) - exact).item()
    name = "teacher's log-probabilities"
    return Check(name, error, LOG_PROB_TOLERANCE if teacher.dtype == torch.float32 else limit)


def _float32_checks(case: Case, actual: Computed, exact: Computed) -> list[Check]:
    outputs, owner = _names(case)
    error, worst = _worst_tensor(actual, exact, largest)
    return [
        Check(outputs, largest(actual.outputs - exact.outputs).item(), LOG_PROB_TOLERANCE),
        Check(f"{owner}gradients", error, GRADIENT_TOLERANCE, worst),
        Check(f"{owner}gradient norm", abs(actual.norm / exact.norm - 1), GRADIENT_TOLERANCE),
    ]


def _bfloat16_checks(
    case: Case, actual: Computed, exact: Computed, rounded: Computed
) -> list[Check]:
    """Holds each error to a multiple of that of `rounded`, which is transformers in bfloat16."""

    def errors(computed: Computed) -> tuple[float, float, float]:
        differences = [computed.gradients[name] - g for name, g in exact.gradients.items()]
        return (
            largest(computed.outputs - exact.outputs).item(),
            # A tensor's largest error can be several times as large in one rounding as in another.
            _worst_tensor(computed, exact, root_mean_square)[0],
            torch.nn.utils.get_total_norm(differences).item() / exact.norm,
        )

    outputs, owner = _names(case)
    in_outputs, in_tensor, in_whole = errors(actual)
    output_limit, tensor_limit, whole_limit = (BFLOAT16_ALLOWANCE * e for e in errors(rounded))
    _, worst = _worst_tensor(actual, exact, root_mean_square)
    return [
        Check(outputs, in_outputs, output_limit),
        Check(f"{owner}gradients", in_tensor, tensor_limit, worst),
        Check(f"{owner}whole gradient", in_whole, whole_limit),
        Check(f"{owner}gradient norm", abs(actual.norm / exact.norm - 1), whole_limit),
    ]


def _worst_tensor(
    actual: Computed, exact: Computed, size: Callable[[Tensor], Tensor]
) -> tuple[float, str]:
    errors = relative_errors(actual.gradients, exact.gradients, size)
    return max((error, name) for name, error in errors.items())


def _names(case: Case) -> tuple[str, str]:
    """Returns the name of the model's outputs, and the prefix of its other checks' names."""
    if case.source.predicts_values:
        return "critic values", "critic "
    return "log-probabilities", ""
