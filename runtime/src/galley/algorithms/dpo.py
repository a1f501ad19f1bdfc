"""DPO: the policy comes to prefer each chosen answer more than the starting model does."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from galley.algorithms.base import POLICY, Job, Report, samples_of, token_count
from galley.algorithms.losses import PreferenceLoss
from galley.algorithms.updates import mean_of_updates
from galley.data.encoding import Prompt
from galley.files import read_json, write_json
from galley.packing.batch import Sample
from galley.recipe import algorithms
from galley.trainer.loss import TokenOutputs


class Dpo:
    def __init__(self, job: Job, settings: algorithms.Dpo) -> None:
        self._job, self._settings = job, settings
        self._policy = job.start_trainer(POLICY)
        self._reference = self._score_reference()

    def step(self, step: int, lr: float) -> Report:
        samples = samples_of(self._job.stream.take(self._settings.rows_per_step))
        outcome = self._policy.accumulate(samples, self._loss(samples))
        update = {**outcome.sums, "grad_norm": self._policy.step(lr)}
        return Report(
            mean_of_updates("train", [update]) | outcome.observations | token_count(samples)
        )

    def validate(self, step: int) -> Report:
        samples = samples_of(self._job.validation)
        rows = self._policy.score(samples).outputs
        scores = TokenOutputs(torch.cat(rows), torch.empty(0), tuple(map(len, rows)))
        return Report(
            {f"val/{name}": term.item() for name, term in self._loss(samples)(scores).items()}
        )

    def _loss(self, samples: Sequence[Sample]) -> PreferenceLoss:
        reference = [self._reference[_key(sample)] for sample in samples]
        return PreferenceLoss(reference, self._settings, len(samples) // 2)

    def _score_reference(self) -> dict[str, float]:
        """No checkpoint is loaded yet, so the policy is the reference: it scores all rows to
        come.
        """
        job, file = self._job, self._job.reference_file
        known: dict[str, float] = read_json(file) if file and file.exists() else {}
        model = job.start_trainer("reference", frozen=True) if job.trained_model else self._policy
        for samples in map(samples_of, self._batches()):
            new = {key: sample for sample in samples if (key := _key(sample)) not in known}
            rows = model.score(list(new.values())).outputs
            known |= {key: row.sum().item() for key, row in zip(new, rows, strict=True)}
        if file:
            write_json(file, known)
        return known

    def _batches(self) -> Iterator[Sequence[Prompt]]:
        """Yields the validation rows, and then every step's."""
        job = self._job
        yield job.validation
        stream, step = job.stream.from_the_start(), 0
        # Once bad rows are mended, it takes more steps than before to reach the checkpoint's place.
        while stream.position < job.saved_data_position:
            yield stream.take(self._settings.rows_per_step)
            step += 1
        for _ in range(min(step, job.saved_step), job.recipe.run.steps * job.learns):
            yield stream.take(self._settings.rows_per_step)


def _key(sample: Sample) -> str:
    tokens = np.concatenate([sample.prompt, [-1], sample.response]).astype("<i8")
    return hashlib.blake2b(tokens.tobytes(), digest_size=12).hexdigest()
