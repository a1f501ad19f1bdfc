"""The RolloutBuffer, which keeps groups of episodes in flight and hands them over scored."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from galley.cluster.pool import WorkerPool
from galley.data.encoding import Prompt
from galley.model.tokenizer import ChatTokenizer
from galley.rewards.loading import TrainerState
from galley.rewards.scorer import Completion, Scorer
from galley.rollout.agents import Agent
from galley.rollout.episode import Episode, Rollout
from galley.rollout.episode_sampler import EpisodeSampler, Limits
from galley.sampler.base import Sampler, SamplingParams
from galley.seeds import derive_seed


class RolloutBuffer:
    """The buffer is synchronous: `take` waits for every group that `put` has started."""

    def __init__(
        self,
        agent: Agent,
        limits: Limits,
        sampler: Sampler,
        pool: WorkerPool,
        scorer: Scorer,
        tokenizer: ChatTokenizer,
    ) -> None:
        self._agent, self._pool, self._scorer = agent, pool, scorer
        self._loop, self._renderer = sampler.loop, tokenizer.renderer
        self._episode_sampler = partial(EpisodeSampler, sampler, tokenizer, limits)
        self._in_flight: list[Future[Episode]] = []
        self._group_size = 1

    def put(
        self, prompts: Sequence[Prompt], group_size: int, params: SamplingParams, seed: int
    ) -> None:
        """Starts a group of episodes for each prompt."""
        episodes = []
        for number, prompt in enumerate(prompts):
            group = derive_seed(seed, number)
            episodes += [
                self._agent(prompt, self._episode_sampler(params, group, derive_seed(group, index)))
                for index in range(group_size)
            ]
        self._in_flight += self._loop.start(episodes)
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
    tokens = [token for sample in episode.samples for token in sample.response.tolist()]
    stopped = not episode.is_truncated
    return Completion(episode.prompt, episode.response, stopped, tokens, place, episode.agent)
