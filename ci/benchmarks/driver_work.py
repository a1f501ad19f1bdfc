"""What the driver does for a large step, with ranks that answer at once."""

import pickle
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import galley
from galley.algorithms.base import Job
from galley.algorithms.grpo import Grpo
from galley.algorithms.rollouts import Episode, Rollout
from galley.cluster.group import WorkerGroup
from galley.cluster.pickling import dumps
from galley.cluster.pool import WorkerPool
from galley.cluster.worker import Task
from galley.plan.placement import WorkerSpec
from galley.platform.cpu import CpuPlatform
from galley.rewards.results import RewardResult
from galley.run.inputs import open_source
from galley.sampler.base import Trajectory
from galley.trainer.microbatch import MicrobatchResult

RANKS, GROUPS, GROUP_SIZE, PROMPT_TOKENS, RESPONSE_TOKENS = 64, 256, 8, 512, 3584


class IdlePool(WorkerPool):
    """Tasks and results are pickled as for real ranks. `seconds` is the ranks' side of that."""

    platform, distributed, seconds = CpuPlatform(), False, 0.0
    slots = tuple(WorkerSpec("rank", number, 0, range(1)) for number in range(RANKS))

    def run(self, phase: str, tasks: Mapping[WorkerSpec, Task]) -> Iterator[tuple[WorkerSpec, Any]]:
        for slot, task in tasks.items():
            message = dumps(task)
            started = time.perf_counter()
            replies = [dumps(item) for item in self._answer(phase, slot, message)]
            self.seconds += time.perf_counter() - started
            yield from ((slot, pickle.loads(reply)) for reply in replies)

    def _answer(self, phase: str, slot: WorkerSpec, message: bytes) -> list[Any]:
        if not phase.endswith(".compute"):
            return [slot.number]
        policy = SimpleNamespace(compute=lambda microbatches: map(_no_news, microbatches))
        return list(pickle.loads(message)(SimpleNamespace(residents={"policy": policy})))

    def close(self) -> None:
        pass


def _no_news(microbatch: Any) -> MicrobatchResult:
    counts = zip(microbatch.samples, microbatch.batch.target_counts, strict=True)
    return MicrobatchResult({index: torch.zeros(count) for index, count in counts})


def _rollout() -> Rollout:
    random, episodes = np.random.default_rng(0), []
    for group in range(GROUPS):
        prompt = tuple(random.integers(150_000, size=PROMPT_TOKENS).tolist())
        for index in range(GROUP_SIZE):
            trajectory = Trajectory(
                prompt=prompt,
                response=random.integers(150_000, size=RESPONSE_TOKENS),
                loss_mask=np.ones(RESPONSE_TOKENS, bool),
                request=group,
                index=index,
                log_probs=np.zeros(RESPONSE_TOKENS, np.float32),
                stop_reason="stop",
                policy_version=0,
            )
            episodes.append(Episode(trajectory, "", "", RewardResult(random.random())))
    return Rollout(episodes, GROUP_SIZE)


def time_the_driver(steps: int) -> None:
    recipe = galley.load_recipe("qwen3/tiny", ["trainer.tokens_per_microbatch=16384"])
    pool, rollout, times = IdlePool(), _rollout(), []
    with tempfile.TemporaryDirectory() as scratch:
        source = open_source(recipe, Path(scratch, "model"))
        tokenizer = SimpleNamespace(stop_ids=frozenset())
        job = Job(recipe, source, tokenizer, None, [], None, WorkerGroup(pool), None)
        grpo = Grpo(job, recipe.algorithm)
        for step in range(1, steps + 1):
            pool.seconds, started = 0.0, time.perf_counter()
            rollout.report(grpo.update(rollout, step, 1e-6))
            times.append(time.perf_counter() - started - pool.seconds)
    print(
        f"  {len(rollout.episodes)} samples of {PROMPT_TOKENS + RESPONSE_TOKENS} tokens over "
        f"{RANKS} ranks take the driver {median(times):.2f} s."
    )
