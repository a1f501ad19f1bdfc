"""Plays groups of episodes on the sampler's loop, and scores each group as it ends."""

import asyncio
import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from galley.cluster.pool import WorkerPool
from galley.data.encoding import Prompt
from galley.model.tokenizer import ChatTokenizer
from galley.rewards.loading import TrainerState
from galley.rewards.scorer import Completion, Scorer
from galley.rollout.agents import Agent
from galley.rollout.episode import Episode, Rollout
from galley.rollout.episode_sampler import EpisodeSampler, Limits
from galley.sampler.base import RequestGroup, Sampler, SamplingParams
from galley.seeds import derive_seed


@dataclass(frozen=True)
class Group:
    """The episodes of one prompt, from the moment that they are started."""

    episodes: Future[list[Episode]]
    """They come scored. Cancelling this frees all that they hold."""
    request_group: RequestGroup

    @property
    def is_queued(self) -> bool:
        """True if it has no first token yet, as far as the last pause showed."""
        return not (self.request_group.has_begun or self.episodes.done())

    @property
    def has_failed(self) -> bool:
        return self.episodes.done() and self.episodes.exception() is not None


class GroupPlayer:
    def __init__(
        self,
        agent: Agent,
        limits: Limits,
        sampler: Sampler,
        pool: WorkerPool,
        scorer: Scorer,
        tokenizer: ChatTokenizer,
    ) -> None:
        self._agent, self.pool, self._scorer = agent, pool, scorer
        self._loop, self._renderer = sampler.loop, tokenizer.renderer
        self._episode_sampler = partial(EpisodeSampler, sampler, tokenizer, limits)

    def start(
        self,
        prompts: Sequence[Prompt],
        group_size: int,
        params: SamplingParams,
        seed: int,
        state: TrainerState,
    ) -> list[Group]:
        """Starts a group of episodes for each prompt."""
        requests = [RequestGroup() for _ in prompts]
        futures = self._loop.start(
            self._play(prompt, requests[n], group_size, params, derive_seed(seed, n), state)
            for n, prompt in enumerate(prompts)
        )
        return list(map(Group, futures, requests))

    def collect(self, groups: Sequence[Group], *, training: bool) -> Rollout:
        """Waits for the groups, and returns them as one rollout in their order."""
        futures = [group.episodes for group in groups]
        try:
            for future in self.pool.as_completed(futures):
                future.result()
        finally:
            for future in futures:
                future.cancel()
        episodes = [episode for future in futures for episode in future.result()]
        self._scorer.watch_failures([(each.prompt, each.reward) for each in episodes])
        totals = (episode.reward.total for episode in episodes)
        lowest = min((total for total in totals if not math.isnan(total)), default=math.inf)
        if training:  # how often validation runs must not change what is learnt
            self._scorer.lowest_reward = min(self._scorer.lowest_reward, lowest)
        group_size = len(episodes) // len(groups)
        return Rollout(episodes, group_size, self._scorer.unfinished_reward(lowest))

    async def _play(
        self,
        prompt: Prompt,
        group: RequestGroup,
        size: int,
        params: SamplingParams,
        seed: int,
        state: TrainerState,
    ) -> list[Episode]:
        samplers = (self._episode_sampler(params, group, derive_seed(seed, n)) for n in range(size))
        tasks = [asyncio.create_task(self._agent(prompt, sampler)) for sampler in samplers]
        try:
            rewards = await self._scorer.score([*map(_completion, tasks)], self._renderer, state)
        finally:
            for task in tasks:
                task.cancel()
        return [replace(t.result(), reward=r) for t, r in zip(tasks, rewards, strict=True)]


async def _completion(playing: asyncio.Task[Episode]) -> Completion:
    episode = await playing
    tokens = [sample.response for sample in episode.samples]
    stopped = not episode.is_truncated
    return Completion(episode.prompt, episode.response, stopped, tokens, episode.agent)
