"""DPO, in which the policy comes to prefer each chosen answer more than the starting model does."""

from collections.abc import Sequence
from typing import cast

import torch

from galley.algorithms.losses import PreferenceLoss
from galley.packing.batch import Sample
from galley.recipe.algorithms import Dpo
from galley.session import Session
from galley.trainer.loss import TokenOutputs


def train_step(session: Session) -> None:
    samples = [sample for row in session.next_rows() for sample in row.samples]
    session.accumulate(samples, _loss(session, samples))
    session.step()


def validate(session: Session) -> dict[str, torch.Tensor]:
    samples = [sample for row in session.validation_rows for sample in row.samples]
    log_probs = session.score(samples)
    outputs = TokenOutputs(torch.cat(log_probs), torch.empty(0), tuple(map(len, log_probs)))
    return _loss(session, samples)(outputs)


def _loss(session: Session, samples: Sequence[Sample]) -> PreferenceLoss:
    settings = cast(Dpo, session.recipe.algorithm)
    return PreferenceLoss(session.reference_log_probs(samples), settings, len(samples) // 2)
