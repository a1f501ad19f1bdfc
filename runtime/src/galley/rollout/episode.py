"""An episode, which is one attempt at a prompt, and a rollout, which is a batch of episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from galley.data.encoding import Prompt
from galley.errors import InputError
from galley.rewards.agent_result import AgentResult, conversation
from galley.rewards.results import RewardResult
from galley.sampler.base import Trajectory


@dataclass(frozen=True)
class Episode:
    prompt: Prompt
    samples: list[Trajectory]
    """The sequences of tokens to train on. There are none if the agent failed before any turn."""
    response: str
    """The text of the model's last turn."""
    reward: RewardResult = field(default_factory=RewardResult)
    agent: AgentResult | None = None
    """What a multi-turn agent tells the rewards. Only such an agent sets the fields below."""
    context_growth: int = 0
    """The tokens that were added between turns, such as tools' results."""
    turns: int = 1
    tool_calls: int = 0
    tool_errors: int = 0
    limit: str | None = None
    """The key of `agent` whose limit the episode ran into."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The whole conversation, the model's last reply included."""
        return conversation(self.prompt.messages, self.response, self.agent)

    @property
    def stop_reason(self) -> str:
        return self.limit or (self.samples[-1].stop_reason if self.samples else "error")

    @property
    def is_truncated(self) -> bool:
        """True if a limit cut the last turn or the episode off."""
        return bool(self.limit) or self.stop_reason == "length"

    @property
    def scored_tokens(self) -> int:
        return sum(sample.scored_tokens for sample in self.samples)


@dataclass(frozen=True)
class Rollout:
    """Scored episodes, group after group. The episodes of a group have the same prompt."""

    episodes: list[Episode]
    group_size: int
    unfinished_reward: float = math.nan
    """The reward of an answer that was too unfinished to score."""

    @cached_property
    def samples(self) -> list[Trajectory]:
        return [sample for episode in self.episodes for sample in episode.samples]

    @cached_property
    def episode_of(self) -> list[int]:
        """Gives the place in `episodes` of each of the samples."""
        return [number for number, episode in enumerate(self.episodes) for _ in episode.samples]

    @cached_property
    def samples_of(self) -> list[range]:
        """Gives the places in `samples` of each episode's sequences."""
        ends = accumulate((len(episode.samples) for episode in self.episodes), initial=0)
        return [range(*pair) for pair in pairwise(ends)]

    @property
    def rewards(self) -> Tensor:
        """The rewards as [groups, group_size], with NaN for an episode that has none."""
        totals = [episode.reward.total for episode in self.episodes]
        rewards = torch.tensor(totals, dtype=torch.float64).view(-1, self.group_size)
        return rewards.masked_fill(self.unfinished, self.unfinished_reward)

    @property
    def unfinished(self) -> Tensor:
        """Flags, shaped like `rewards`, for the answers that got `unfinished_reward`."""
        flags = [episode.reward.is_unfinished for episode in self.episodes]
        return torch.tensor(flags, dtype=torch.bool).view(-1, self.group_size)

    @property
    def lengths(self) -> Tensor:
        """Each episode's response tokens, tool results included, shaped like `rewards`."""
        lengths = [episode.scored_tokens + episode.context_growth for episode in self.episodes]
        return torch.tensor(lengths).view(-1, self.group_size)

    def select(self, groups: Sequence[int] | Tensor) -> Self:
        """Returns a rollout of some groups, chosen by their numbers or by a boolean mask."""
        places = torch.arange(len(self.episodes)).view(-1, self.group_size)
        try:
            kept = places[groups if isinstance(groups, Tensor) else list(groups), :]
        except IndexError as error:
            raise InputError(f"The rollout has {len(places)} groups: {error}") from None
        return replace(self, episodes=[self.episodes[place] for place in kept.flatten().tolist()])

    def __add__(self, later: Self) -> Self:
        """Joins two rollouts. The later one's `unfinished_reward` has seen more, so it holds."""
        if later.group_size != self.group_size:
            raise InputError(
                f"Rollouts with groups of {self.group_size} and {later.group_size} cannot be added."
            )
        return replace(later, episodes=self.episodes + later.episodes)
