"""Runs the real driver, in real time, over simulated devices that only sleep and count."""

import pickle
import tempfile
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import galley
from galley.algorithms import grpo
from galley.cluster.group import WorkerGroup
from galley.cluster.pool import WorkerPool
from galley.cluster.worker import Rendezvous, Task, Worker
from galley.journal import read_journal
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.pickling import dumps
from galley.plan.placement import Placement, WorkerSpec
from galley.platform.cpu import CpuPlatform
from galley.sampler.engine import Changes, Engine, Output, Request
from galley.sampler.replicas import SyncReceipt
from galley.trainer.microbatch import MicrobatchResult
from galley.weights.blocks import Boxes
from galley.weights.link import SyncLink

RANKS, REPLICAS, GROUPS, GROUP_SIZE, STALENESS = 8, 8, 256, 8, 6
# Lengths are log-normal, by prompt and then by answer, and cut off at the longest.
MEDIAN_TOKENS, PROMPT_SIGMA, ANSWER_SIGMA, LONGEST = 3000, 0.8, 0.6, 32768
SLOTS, DECODE_SECONDS, PREFILL_TOKENS_PER_SECOND = 128, 0.01, 200_000
TRAINED_TOKENS_PER_SECOND, SYNC_SECONDS = 20_000, 2.0
LOG_PROB, NO_WEIGHTS_CHECKSUM = -1.0, 0
# Python names a thread after its function. These are the ends of the reward pool's threads' names.
REWARD_THREADS = ("_scheduler_loop)", "_manager_loop)", "(_serve)")


@dataclass
class _Sample:
    request: Request
    length: int
    drawn: int = 0

    def output(self, *, is_finished: bool) -> Output:
        tokens = np.random.default_rng(self.request.seed).integers(32, 94, self.drawn)
        is_cut_off = self.drawn == self.request.params.max_new_tokens
        reason: Any = ("length" if is_cut_off else "stop") if is_finished else None
        return Output(self.request.id, tokens, np.full(self.drawn, LOG_PROB, np.float32), reason)


class SimulatedReplica:
    """Decodes its full slots at a fixed pace, and prefills what joins or resumes."""

    def __init__(self, tensor_names: Sequence[str]) -> None:
        self._tensor_names = tensor_names
        self._waiting: deque[_Sample] = deque()
        self._running: list[_Sample] = []
        self.drawn_tokens, self.prefill_seconds = 0, 0.0

    def generate(self, changes: Changes) -> list[Output]:
        started, seconds, finished = time.monotonic(), 0.0, []
        self._waiting += (_Sample(request, _tokens_left(request)) for request in changes.new)
        while (self._waiting or self._running) and seconds < changes.seconds:
            while self._waiting and len(self._running) < SLOTS:
                self._running.append(self._waiting.popleft())
                prefill = len(self._running[-1].request.prompt) / PREFILL_TOKENS_PER_SECOND
                self.prefill_seconds, seconds = self.prefill_seconds + prefill, seconds + prefill
            for sample in self._running:
                sample.drawn += 1
            self.drawn_tokens += len(self._running)
            finished += [s.output(is_finished=True) for s in self._running if s.drawn == s.length]
            self._running = [sample for sample in self._running if sample.drawn < sample.length]
            seconds += DECODE_SECONDS
        time.sleep(max(started + seconds - time.monotonic(), 0))
        return finished

    def preempt(self) -> list[Output]:
        samples, self._running, self._waiting = [*self._running, *self._waiting], [], deque()
        return [sample.output(is_finished=False) for sample in samples]

    pause = Engine.pause

    def wanted(self) -> list[Boxes]:
        """Names every tensor, as the driver requires, but asks for no part of any."""
        return [dict.fromkeys(self._tensor_names, ())]

    def finish_sync(self) -> list[SyncReceipt]:
        time.sleep(SYNC_SECONDS)
        return [SyncReceipt(NO_WEIGHTS_CHECKSUM)]

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: None


def _tokens_left(request: Request) -> int:
    scale = Random(request.group).lognormvariate(0, PROMPT_SIGMA)
    length = MEDIAN_TOKENS * scale * Random(request.seed).lognormvariate(0, ANSWER_SIGMA)
    return min(max(round(length) - request.resumed_tokens, 1), request.params.max_new_tokens)


class SimulatedRank:
    def __init__(self, number: int) -> None:
        self._number = number

    def data_rank(self) -> int:
        return self._number

    def compute(self, microbatches: Sequence[Any]) -> list[MicrobatchResult]:
        batches = [zip(m.samples, m.batch.target_counts, strict=True) for m in microbatches]
        outputs = [{i: torch.full((count,), LOG_PROB) for i, count in each} for each in batches]
        tokens = sum(len(row) for each in outputs for row in each.values())
        time.sleep(tokens / TRAINED_TOKENS_PER_SECOND)
        return list(map(MicrobatchResult, outputs))

    def step(self, lr: float) -> float:
        return 1.0

    def connect(self, link: SyncLink) -> int:
        """Returns the rounds of a weight sync, which has nothing to send."""
        return 0

    def finish(self) -> int:
        return NO_WEIGHTS_CHECKSUM

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: None


class SimulatedPool(WorkerPool):
    """Gives each worker a thread. Tasks and results are pickled as for real workers."""

    platform, distributed = CpuPlatform(), False

    def __init__(self, placement: Placement, source: SourceModel) -> None:
        self.specs = [*placement.ranks, *placement.replicas]
        self.replicas = [SimulatedReplica(list(source.tensors)) for _ in placement.replicas]
        self.worker_cpu_seconds = dict.fromkeys(self.specs, 0.0)
        self._threads = {spec: ThreadPoolExecutor(1) for spec in self.specs}
        self._waiters, self._submitting = ThreadPoolExecutor(4 * len(self.specs)), threading.Lock()
        self._workers = {spec: self._worker(spec) for spec in self.specs}

    def submit(self, phase: str, tasks: Mapping[WorkerSpec, Task]) -> Future[list[Any]]:
        if phase.startswith("starting the"):  # the simulated objects are there already
            tasks = {}
        with self._submitting:
            calls = [self._threads[s].submit(self._run, s, dumps(t)) for s, t in tasks.items()]
        return self._waiters.submit(lambda: [pickle.loads(call.result()) for call in calls])

    def close(self) -> None:
        for executor in (*self._threads.values(), self._waiters):
            executor.shutdown()

    def _worker(self, spec: WorkerSpec) -> Worker:
        held = self.replicas[spec.number] if spec.role == "replica" else SimulatedRank(spec.number)
        objects = dict.fromkeys(("policy", "sync", "sampler"), held)
        unused = Rendezvous("", None, timedelta())
        return Worker(spec.number, self.platform, torch.device("cpu"), False, unused, objects)

    def _run(self, spec: WorkerSpec, task: bytes) -> bytes:
        started = time.thread_time()
        result = dumps(pickle.loads(task)(self._workers[spec]))
        self.worker_cpu_seconds[spec] += time.thread_time() - started
        return result


class _Enough(Exception):
    """Ends the run in full flow, since the last steps of a run start nothing new."""


def _reward_pool_seconds() -> float:
    """Returns the CPU time of the threads that serve the reward workers, pebble's and Galley's."""
    threads = [each for each in threading.enumerate() if each.name.endswith(REWARD_THREADS)]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)


def simulate(steps: int = 12) -> None:
    keys = [
        f"rollout={{prompts_per_step: {GROUPS}, samples_per_prompt: {GROUP_SIZE}}}",
        f"rollout={{max_new_tokens: {LONGEST}, max_staleness: {STALENESS}}}",
        f"rollout={{placement: split, devices: {REPLICAS}, cache_gib: 0.1}}",
        f"cluster.devices_per_node={RANKS + REPLICAS}",
        f"trainer.tokens_per_microbatch={LONGEST}",
        *("reward.function=hashed", "data.validation=null", "checkpoint.every=null"),
    ]
    pool: SimulatedPool
    clocks: list[tuple[float, ...]] = []
    decode, decode_seconds = ChatTokenizer.decode, 0.0

    def timed_decode(*arguments: Any, **keywords: Any) -> str:
        nonlocal decode_seconds
        started, text = time.thread_time(), decode(*arguments, **keywords)
        decode_seconds += time.thread_time() - started
        return text

    def start_workers(placement: Placement, _: Any, source: SourceModel, **__: Any) -> WorkerGroup:
        nonlocal pool
        pool = SimulatedPool(placement, source)
        return WorkerGroup(pool)

    def step(session: galley.Session) -> dict[str, float]:
        driver_cpu = time.process_time() - sum(pool.worker_cpu_seconds.values())
        clocks.append((time.perf_counter(), driver_cpu, decode_seconds, _reward_pool_seconds()))
        if session.step_number > steps:
            raise _Enough
        return grpo.train_step(session)

    with tempfile.TemporaryDirectory() as scratch:
        recipe = galley.load_recipe("qwen3/tiny", [*keys, f"run.dir={scratch}/run"])
        with (
            patch("galley.run.resources.start_workers", start_workers),
            patch.object(ChatTokenizer, "decode", timed_decode),
            galley.Session(recipe) as session,
            suppress(_Enough),
        ):
            session.run(step)
        metrics = read_journal(Path(scratch, "run/metrics.jsonl"))
    seconds, driver_cpu, tokenizer_cpu, reward_cpu = np.subtract(clocks[-1], clocks[0])
    own_cpu = driver_cpu - tokenizer_cpu - reward_cpu
    decoding = fmean(each.drawn_tokens for each in pool.replicas) * DECODE_SECONDS / SLOTS
    prefilling = fmean(each.prefill_seconds for each in pool.replicas)
    idle = sum(step["time/sampler_idle"] for step in metrics)
    print(
        f"  {steps} steps of {seconds / steps:.0f} s, with answers of "
        f"{fmean(step['train/response_tokens'] for step in metrics):.0f} tokens on average, "
        f"{fmean(step['train/truncated'] for step in metrics):.1%} of them at the limit, and a "
        f"staleness of at most {max(step['train/max_staleness'] for step in metrics)}.\n"
        f"  The replicas had work for {1 - idle / seconds:.1%} of the time. Counted in full slots, "
        f"they decoded for {decoding / seconds:.1%} and prefilled for {prefilling / seconds:.1%}.\n"
        f"  The driver took {driver_cpu / steps:.1f} CPU seconds a step. As shares of a step, the "
        f"tokenizer took {tokenizer_cpu / seconds:.1%}, the reward pool "
        f"{reward_cpu / seconds:.1%}, and all else {own_cpu / seconds:.1%}."
    )
