"""Times the agent workload's rollout with tools that sleep, against the least it could take."""

import os
import tempfile
import time
from itertools import zip_longest
from pathlib import Path
from random import Random
from statistics import median

import slow_shop
from galley import Session
from galley.rewards.loading import TrainerState
from galley.rollout.episode import Episode
from galley.sampler.base import RequestGroup, SamplingParams
from galley.seeds import derive_seed
from processes import write_prompts
from run_galley import recipe_of, tools_key
from shop_model import tuned_model
from workloads import WORKLOADS

WORKLOAD = WORKLOADS["agent-short"]
MEDIAN_SECONDS = (0.2, 1.0, 5.0)
SEED = 0


class Rollouts:
    """Plays the same episodes again and again, each time from an empty cache.

    `Session.sample` would take a new seed for each call, so this goes to the session's player.
    """

    def __init__(self, session: Session, median_file: Path) -> None:
        self._rows, self._median_file = session.next_rows(), median_file
        self._resources = resources = session._resources
        self._player, stop_ids = resources.rollouts.player, resources.inputs.tokenizer.stop_ids
        self._params = SamplingParams(WORKLOAD.new_tokens, stop_ids, WORKLOAD.temperature)
        groups = [derive_seed(SEED, number) for number in range(WORKLOAD.prompts)]
        self.seeds = [derive_seed(g, n) for g in groups for n in range(WORKLOAD.samples)]
        """Each episode has the seed that the player derives for it."""

    def all_together(self, sleep: float) -> tuple[float, list[Episode]]:
        started = self._start(sleep)
        state = TrainerState(0, 1, 0)
        groups = self._player.start(self._rows, WORKLOAD.samples, self._params, SEED, state)
        episodes = self._player.collect(groups, training=False).episodes
        return time.perf_counter() - started, episodes

    def alone(self, place: int) -> tuple[float, Episode]:
        """Plays one episode without sleeps."""
        started, player = self._start(0), self._player
        sampler = player._episode_sampler(self._params, RequestGroup(), self.seeds[place])
        playing = player._loop.start(
            [player._agent(self._rows[place // WORKLOAD.samples], sampler)]
        )
        episode = self._resources.workers.pool.wait(*playing)
        return time.perf_counter() - started, episode

    def _start(self, sleep: float) -> float:
        self._median_file.write_text(str(sleep))
        self._resources.rollouts.sync.pause_for_trainer()
        self._resources.rollouts.sync.wake_sampler()
        return time.perf_counter()


def time_slow_tools(rounds: int) -> None:
    model = tuned_model(WORKLOAD)
    with tempfile.TemporaryDirectory() as scratch:
        write_prompts(Path(scratch), WORKLOAD, WORKLOAD.questions(None, 1))
        os.environ[slow_shop.MEDIAN_FILE] = median_file = f"{scratch}/median"
        keys = [f"agent.tools={tools_key(slow_shop)}", "agent.tool_timeout_seconds=300"]
        with Session(recipe_of("agent-short", model, Path(scratch), *keys)) as session:
            _compare(Rollouts(session, Path(median_file)), rounds)


def _compare(rollouts: Rollouts, rounds: int) -> None:
    """The settings take turns, since the machine's speed drifts."""
    _, episodes = rollouts.all_together(0)  # the first rollout starts the tools' processes
    # Galley seeds `random` for each call, so the sleeps are known. These have a median of 1.
    sleeps = [
        [slow_shop.delay(1, Random(derive_seed(seed, "call", n))) for n in range(e.tool_calls)]
        for seed, e in zip(rollouts.seeds, episodes, strict=True)
    ]
    slowest = max(range(len(sleeps)), key=lambda place: sum(sleeps[place]))
    alone: list[float] = []
    together: dict[float, list[float]] = {sleep: [] for sleep in (0, *MEDIAN_SECONDS)}
    for _ in range(rounds):
        seconds, episode = rollouts.alone(slowest)
        alone.append(seconds)
        print(f"    the episode that sleeps most, alone: {seconds:.1f} s, {_counts([episode])}")
        for sleep, times in together.items():
            seconds, episodes = rollouts.all_together(sleep)
            times.append(seconds)
            print(f"    a median sleep of {sleep} s: {seconds:.1f} s, {_counts(episodes)}")
    compute = median(together[0])
    for sleep in MEDIAN_SECONDS:
        seconds, asleep = median(together[sleep]), sleep * sum(sleeps[slowest])
        longest = asleep + median(alone)
        barriers = compute + sleep * sum(map(max, zip_longest(*sleeps, fillvalue=0)))
        print(
            f"  With sleeps of {sleep} s, the median rollout takes {seconds:.1f} s. That is "
            f"{seconds / max(compute, longest):.2f}x the larger of the compute time "
            f"({compute:.1f} s) and the slowest episode ({longest:.1f} s, {asleep:.1f} s of it "
            f"asleep). With a barrier after each turn it would take {barriers:.1f} s."
        )


def _counts(episodes: list[Episode]) -> str:
    tokens, turns = sum(e.scored_tokens for e in episodes), sum(e.turns for e in episodes)
    errors = sum(episode.tool_errors for episode in episodes)
    return f"{tokens} sampled tokens, {turns} turns, {errors} failed calls"
