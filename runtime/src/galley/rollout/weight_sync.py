"""Keeps the sampler's weights current, and passes shared devices between it and the trainers."""

import time
from collections.abc import Collection, Sequence

from galley.packing.batch import Sample
from galley.rollout.probe import Probe
from galley.sampler.base import Sampler, Trajectory
from galley.trainer.backend import PARTS, Part
from galley.trainer.trainer import Trainer


class WeightSync:
    def __init__(
        self,
        sampler: Sampler,
        policy: Trainer,
        trainers: Collection[Trainer],
        probe: Probe | None = None,
        *,
        overlaps: bool = False,
    ) -> None:
        self._sampler, self._policy, self._trainers = sampler, policy, trainers
        self.probe = probe
        """The probe checks each weight sync of an asynchronous run. A synchronous one has none."""
        self.overlaps = overlaps
        """True if the sampler keeps generating while the trainers work."""
        self.version = 0
        """The policy version: it rises at the first update after a rollout."""
        self._rollout_version: int | None = None
        self._serving_version: int | None = None  # None while the sampler sleeps

    def wake_sampler(self) -> float:
        """Has the sampler serve the present weights, and returns the seconds that sending took.

        The steps are in the order that needs the least memory. A trainer comes back by itself when
        it is next called.
        """
        sampler, policy = self._sampler, self._policy
        self.note_rollout()
        if self._serving_version == self.version:
            # The probe runs even without a sync, since a wrong version could be why none is due.
            if self.probe and not self.probe.is_open:
                self.probe.start(self.version)
            return 0.0
        started = time.perf_counter()
        self._pause()
        seconds = time.perf_counter() - started
        if self.probe:  # now, so that it does not queue behind the paused requests
            self.probe.start(self.version)
        sent: list[Part] = ["base", "weights"] if sampler.takes_merged_weights else ["weights"]
        if sampler.shares_devices:
            with policy.activities.doing("offload"):
                for trainer in self._trainers:
                    trainer.offload(*(p for p in PARTS if trainer is not policy or p not in sent))
        with policy.activities.doing("sync"), sampler.activities.doing("sync"):
            policy.onload(*sent)
            sampler.wake_weights()
            started = time.perf_counter()
            sampler.load_weights(self.version)
            seconds += time.perf_counter() - started
            if sampler.shares_devices:
                policy.offload(*sent)
            sampler.wake_cache()
        self._serving_version = self.version
        return seconds

    def pause_for_trainer(self) -> None:
        """Pauses a sampler that takes turns with the trainers. It must precede all their work."""
        if not self.overlaps and self._serving_version is not None:
            try:
                if self.probe:
                    self.probe.wait()
            finally:
                self._pause()

    def note_rollout(self) -> None:
        self._rollout_version = self.version

    def note_update(self) -> None:
        if self._rollout_version == self.version:
            self.version += 1

    def is_on_policy(self, samples: Sequence[Sample]) -> bool:
        """Returns True if the policy's present weights drew every token of these samples."""
        return all(
            isinstance(sample, Trajectory) and (sample.policy_versions == self.version).all()
            for sample in samples
        )

    def _pause(self) -> None:
        if self._serving_version is not None:
            self._serving_version = None
            self._sampler.sleep()
