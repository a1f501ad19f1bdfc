"""Supervised fine-tuning, which raises the likelihood of the assistant's turns."""

from galley.algorithms.losses import LikelihoodLoss
from galley.session import Session


def train_step(session: Session) -> None:
    samples = [sample for row in session.next_rows() for sample in row.samples]
    tokens = sum(sample.scored_tokens for sample in samples)
    session.accumulate(samples, LikelihoodLoss([None] * len(samples), tokens))
    session.step()
