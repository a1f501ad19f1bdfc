"""The RolloutBuffer, which keeps groups of episodes in flight and hands them over scored."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from galley.cluster.pool import WorkerPool
from galley.data.encoding import Prompt
from galley.family import Renderer
from galley.rewards.loading import TrainerState
from galley.rewards.scorer import Completion, Scorer
from galley.rollout.agents import Agent
from galley.rollout.episode import Episode, Rollout
from galley.sampler.base import Sampler, SamplingParams
from galley.seeds import derive_seed


class RolloutBuffer:
    """The buffer is synchronous: `take` waits for every group that `put` has started."""

    def __init__(
        self, agent: Agent, sampler: Sampler, pool: WorkerPool, scorer: Scorer, renderer: Renderer
    ) -> None:
        self._agent, self._sampler, self._pool = agent, sampler, pool
        self._scorer, self._renderer = scorer, renderer
        self._in_flight: list[Future[Episode]] = []
        self._group_size = 1

    def put(
        self, prompts: Sequence[Prompt], group_size: int, params: SamplingParams, seed: int
    ) -> None:
        """Starts a group of episodes for each prompt."""
        episodes = []
        for number, prompt in enumerate(prompts):
            group = derive_seed(seed, number)
            sample = partial(self._sampler.sample, params=params, group=group)
            episodes += [
                self._agent(prompt, partial(sample, seed=derive_seed(group, index)))
                for index in range(group_size)
            ]
        self._in_flight += self._sampler.loop.start(episodes)
        self._group_size = group_size

    def take(self, state: TrainerState, *, training: bool) -> Rollout:
        """Returns the groups in the order of their prompts. Each episode is scored as it ends."""
        futures, self._in_flight = self._in_flight, []
        places = {future: place for place, future in enumerate(futures)}
        finished: list[Future[Episode]] = []

        def completions() -> Iterator[Completion]:
            for future in self._pool.as_completed(futures):
                finished.append(future)
                yield _completion(future.result(), divmod(places[future], self._group_size))

        try:
            results = self._scorer.score(completions(), self._renderer, self._group_size, state)
        finally:
            for future in futures:
                future.cancel()
        rewards = dict(zip(finished, results, strict=True))
        lowest = min((r.total for r in results if not math.isnan(r.total)), default=math.inf)
        if training:  # how often validation runs must not change what is learnt
            self._scorer.lowest_reward = min(self._scorer.lowest_reward, lowest)
        episodes = [replace(future.result(), reward=rewards[future]) for future in futures]
        return Rollout(episodes, self._group_size, self._scorer.unfinished_reward(lowest))


def _completion(episode: Episode, place: tuple[int, int]) -> Completion:
    tokens = episode.samples[-1].response.tolist()
    return Completion(episode.prompt, episode.response, not episode.is_truncated, tokens, place)
