"""Builds a batch with a deep prefix tree, on which every term of the losses has a gradient."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import torch

from galley.algorithms.losses import (
    LikelihoodLoss,
    PolicyLoss,
    PolicyTarget,
    PreferenceLoss,
    UpdateSize,
    ValueLoss,
    ValueTarget,
)
from galley.model.critic import CriticModel
from galley.model.source import SourceModel
from galley.ops.verify.reference import (
    make_samples,
    make_tree_samples,
    plain_model_of,
    plain_scores,
    with_planted_routes,
)
from galley.packing.batch import Sample
from galley.plan.adapter import Adapter
from galley.plan.peft_folder import adapter_of
from galley.recipe import Recipe
from galley.recipe.algorithms import Dpo, PolicyGradient, Ppo
from galley.trainer.loss import Loss
from galley.weights.adapter_files import starting_values
from galley.weights.export import export_adapter

RESPONSE_LENGTHS = (1, 2, 30, 60)


@dataclass(frozen=True)
class Case:
    role: str
    source: SourceModel
    samples: list[Sample]
    loss: Loss


def revealing_adapter(recipe: Recipe, source: SourceModel, folder: Path) -> Adapter | None:
    """Writes the recipe's adapter with a random B, since at zero A would have no gradient."""
    if not (adapter := adapter_of(recipe, source.family, source.text_config)):
        return None
    factors = dict(starting_values(source, adapter))
    generator = torch.Generator().manual_seed(recipe.run.seed)
    for weight in adapter.weights.values():
        std = 0.5 / (weight.scale * weight.rank**0.5)
        factors[weight.factors[1]].normal_(0, std, generator=generator)
    folder.mkdir()
    export_adapter(source, adapter, factors, folder, {})
    return replace(adapter, folder=folder)


def cases(recipe: Recipe, source: SourceModel, adapter: Adapter | None = None) -> list[Case]:
    algorithm, generator = recipe.algorithm, torch.Generator().manual_seed(recipe.run.seed)
    samples = make_samples((1, 65, 20), RESPONSE_LENGTHS, recipe.run.seed)
    samples += make_tree_samples(seed=recipe.run.seed)
    if recipe.trainer.routing_replay:
        samples = with_planted_routes(samples, source.text_config)
    tokens = sum(sample.scored_tokens for sample in samples)

    def noise(like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=generator)

    @torch.no_grad()
    def outputs(model: SourceModel) -> tuple[torch.Tensor, ...]:
        scores = plain_scores(
            plain_model_of(model, adapter=adapter), samples, recipe.rollout.temperature
        )
        return tuple(scores.outputs.float().split(list(scores.counts)))

    if algorithm.needs.data == "demonstrations":
        return [Case("policy", source, samples, LikelihoodLoss([None] * len(samples), tokens))]
    if algorithm.needs.data == "preferences":
        reference = [float((row + noise(row)).sum()) for row in outputs(source)]
        loss = PreferenceLoss(reference, cast(Dpo, algorithm), len(samples) // 2)
        return [Case("policy", source, samples, loss)]

    # Whole numbers lie well inside or well outside a clip, where rounding cannot change the side.
    targets = [
        PolicyTarget(
            noise(row),
            row + noise(row[0]).round(),
            row + 0.3 * noise(row),
            row + noise(row).round(),
        )
        for row in outputs(source)
    ]
    size = UpdateSize(tokens, len(samples), max(len(sample.response) for sample in samples))
    is_on_policy = not recipe.rollout.max_staleness
    policy_loss = PolicyLoss(targets, cast(PolicyGradient, algorithm), size, is_on_policy)
    found = [Case("policy", source, samples, policy_loss)]
    if "critic" in algorithm.needs.models:
        critic, clip = CriticModel(source.folder), cast(Ppo, algorithm).value_clip
        values = [
            ValueTarget(row + 3 * noise(row).sign(), row + noise(row).round())
            for row in outputs(critic)
        ]
        found.append(Case("critic", critic, samples, ValueLoss(values, clip, tokens)))
    return found
