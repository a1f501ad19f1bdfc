"""An episode, which is one attempt at a prompt, and a rollout, which is a batch of episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from galley.data.encoding import Prompt
from galley.errors import InputError
from galley.rewards.results import RewardResult
from galley.sampler.base import Trajectory


@dataclass(frozen=True)
class Episode:
    prompt: Prompt
    samples: list[Trajectory]
    """The sequences of tokens to train on. A single-turn episode has one."""
    response: str
    """The text that the reward judges."""
    reward: RewardResult = field(default_factory=RewardResult)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The whole conversation, the model's reply included."""
        return [*map(dict, self.prompt.messages), {"role": "assistant", "content": self.response}]

    @property
    def is_truncated(self) -> bool:
        """True if the token limit cut the response off."""
        return self.samples[-1].stop_reason == "length"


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
        """The number of response tokens in each episode, shaped like `rewards`."""
        lengths = [sum(len(s.response) for s in episode.samples) for episode in self.episodes]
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
