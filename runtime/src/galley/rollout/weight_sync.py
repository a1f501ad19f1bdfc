"""Keeps the sampler's weights current, and passes shared devices between it and the trainers."""

import time
from collections.abc import Collection, Sequence

from galley.packing.batch import Sample
from galley.sampler.base import Sampler, Trajectory
from galley.trainer.backend import PARTS
from galley.trainer.trainer import Trainer


class WeightSync:
    def __init__(self, sampler: Sampler, policy: Trainer, trainers: Collection[Trainer]) -> None:
        self._sampler, self._policy, self._trainers = sampler, policy, trainers
        self.version = 0
        """The policy version: it rises when weights that the sampler has had are updated."""
        self._sent_version: int | None = None
        self._is_awake = False

    def wake_sampler(self) -> float:
        """Readies the sampler, and returns the seconds that sending the weights took.

        The steps are in the order that needs the least memory. A trainer comes back by itself when
        it is next called.
        """
        if self._is_awake:
            return 0.0
        sampler, policy = self._sampler, self._policy
        if sampler.shares_devices:
            for trainer in self._trainers:
                trainer.offload(*(p for p in PARTS if trainer is not policy or p != "weights"))
        policy.onload("weights")
        sampler.wake_weights()
        started = time.perf_counter()
        sampler.load_weights(self.version)
        seconds = time.perf_counter() - started
        if sampler.shares_devices:
            policy.offload("weights")
        sampler.wake_cache()
        self._is_awake, self._sent_version = True, self.version
        return seconds

    def sleep_sampler(self) -> None:
        """Frees the devices that the sampler shares. It must precede any work of a trainer."""
        if self._is_awake:
            self._is_awake = False
            self._sampler.sleep()

    def note_update(self) -> None:
        if self._sent_version == self.version:
            self.version += 1

    def is_on_policy(self, samples: Sequence[Sample]) -> bool:
        """Returns True if the policy's present weights drew every token of these samples."""
        return all(
            isinstance(sample, Trajectory) and (sample.policy_versions == self.version).all()
            for sample in samples
        )
