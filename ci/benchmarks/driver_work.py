"""What the driver does for a large step, with ranks that answer at once."""

import pickle
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import galley
from galley.algorithms import grpo
from galley.cluster.group import WorkerGroup
from galley.cluster.pool import WorkerPool
from galley.cluster.worker import Task
from galley.data.encoding import Prompt
from galley.packing.batch import pack
from galley.packing.microbatches import plan_microbatches
from galley.packing.tree import PrefixTree
from galley.pickling import dumps
from galley.plan.placement import WorkerSpec
from galley.platform.cpu import CpuPlatform
from galley.rewards.results import RewardResult
from galley.rewards.scorer import Scorer
from galley.rollout.episode import Episode, Rollout
from galley.rollout.weight_sync import WeightSync
from galley.run.inputs import open_source
from galley.run.resources import POLICY, Resources, trainer_spec
from galley.sampler.base import Trajectory
from galley.session import AttachedSession
from galley.trainer.microbatch import MicrobatchResult
from galley.trainer.trainer import Trainer

RANKS, GROUPS, GROUP_SIZE, PROMPT_TOKENS, RESPONSE_TOKENS = 64, 256, 8, 512, 3584
SCALE, VOCABULARY, BUDGET = 10, 256, 16384


class IdlePool(WorkerPool):
    """Tasks and results are pickled as for real ranks. `seconds` is the ranks' side of that."""

    platform, distributed, seconds = CpuPlatform(), False, 0.0
    specs = tuple(WorkerSpec("rank", number, 0, range(1)) for number in range(RANKS))

    def submit(self, phase: str, tasks: Mapping[WorkerSpec, Task]) -> Future[list[Any]]:
        results = []
        for spec, task in tasks.items():
            message = dumps(task)
            started = time.perf_counter()
            reply = dumps(self._answer(phase, spec, message))
            self.seconds += time.perf_counter() - started
            results.append(pickle.loads(reply))
        future: Future[list[Any]] = Future()
        future.set_result(results)
        return future

    def _answer(self, phase: str, spec: WorkerSpec, message: bytes) -> Any:
        if not phase.endswith(".compute"):
            return spec.number
        policy = SimpleNamespace(compute=lambda microbatches: list(map(_no_news, microbatches)))
        return pickle.loads(message)(SimpleNamespace(objects={"policy": policy}))

    def close(self) -> None:
        pass


def _no_news(microbatch: Any) -> MicrobatchResult:
    counts = zip(microbatch.samples, microbatch.batch.target_counts, strict=True)
    return MicrobatchResult({index: torch.zeros(count) for index, count in counts})


def _rollout(groups: int) -> Rollout:
    random, episodes = np.random.default_rng(0), []
    system_prompt = random.integers(VOCABULARY, size=PROMPT_TOKENS // 2).tolist()
    for _ in range(groups):
        prompt = (*system_prompt, *random.integers(VOCABULARY, size=PROMPT_TOKENS // 2).tolist())
        for _ in range(GROUP_SIZE):
            trajectory = Trajectory(
                prompt=prompt,
                response=random.integers(VOCABULARY, size=RESPONSE_TOKENS),
                loss_mask=np.ones(RESPONSE_TOKENS, bool),
                log_probs=np.zeros(RESPONSE_TOKENS, np.float32),
                stop_reason="stop",
                policy_versions=np.zeros(RESPONSE_TOKENS, int),
            )
            episodes.append(
                Episode(Prompt(prompt, "", {}, ""), [trajectory], "", RewardResult(random.random()))
            )
    return Rollout(episodes, GROUP_SIZE)


def _train_on(rollout: Rollout, session: AttachedSession) -> dict[str, float]:
    session._log.add_rollout(rollout, 0, 0.0, 0.0)
    return grpo.update(session, rollout)


def time_the_driver(steps: int) -> None:
    """The sizes take turns and do equal work, since garbage is collected only now and then."""
    rollout, scaled = (_rollout(groups) for groups in (GROUPS, SCALE * GROUPS))
    size = f"{GROUPS * GROUP_SIZE} samples of {PROMPT_TOKENS + RESPONSE_TOKENS} tokens"
    for work, seconds in (("Planning and packing", _packing_seconds), ("All", _driver_seconds)):
        seconds(scaled, 1)  # the first use of so much memory is slow
        rounds = [(seconds(rollout, SCALE), seconds(scaled, 1)) for _ in range(steps)]
        small, large = map(fmean, zip(*rounds, strict=True))
        print(
            f"  {work}: {size} over {RANKS} ranks take {small:.2f} s, and {SCALE} times as many "
            f"{large / small:.1f}x that."
        )


def _packing_seconds(rollout: Rollout, steps: int) -> float:
    samples, times = rollout.samples, []
    for _ in range(steps):
        started = time.perf_counter()
        tree = PrefixTree.of(samples, BUDGET)
        plan = plan_microbatches(tree, BUDGET, packing=True, ranks=RANKS)
        batches = [pack(tree.select(part)) for share in plan for part in share]
        times.append(time.perf_counter() - started)
        del tree, batches
    return fmean(times)


def _driver_seconds(rollout: Rollout, steps: int) -> float:
    recipe = galley.load_recipe("qwen3/tiny", [f"trainer.tokens_per_microbatch={BUDGET}"])
    pool, times = IdlePool(), []
    with tempfile.TemporaryDirectory() as scratch:
        source = open_source(recipe, Path(scratch, "model"))
        workers = WorkerGroup(pool)
        policy = Trainer(workers, POLICY, trainer_spec(recipe, source))
        inputs = SimpleNamespace(recipe=recipe, scorer=Scorer(recipe.reward))
        sync = WeightSync(None, policy, [policy])  # it never wakes, so the rollout stays on-policy
        rollouts = SimpleNamespace(sync=sync)
        session = AttachedSession(Resources(inputs, None, workers, {POLICY: policy}, rollouts))
        for step in range(1, steps + 1):
            pool.seconds, started = 0.0, time.perf_counter()
            session.perform(partial(_train_on, rollout), "train", step)
            times.append(time.perf_counter() - started - pool.seconds)
    return fmean(times)
