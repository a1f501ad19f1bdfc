"""Agents. An agent is a coroutine function that plays one episode against the sampler."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

from galley.data.encoding import Prompt
from galley.rewards.agent_result import AgentResult
from galley.rewards.results import RewardResult
from galley.rollout.episode import Episode
from galley.rollout.episode_sampler import EpisodeSampler, Turn

Agent = Callable[[Prompt, EpisodeSampler], Coroutine[Any, Any, Episode]]


async def single_turn(prompt: Prompt, sampler: EpisodeSampler) -> Episode:
    """Asks for one reply to the prompt."""
    await sampler.sample(prompt.tokens)
    return Episode(prompt, sampler.sequences.samples(), sampler.turns[-1].parsed.text)


def recorded_episode(prompt: Prompt, sampler: EpisodeSampler, result: AgentResult) -> Episode:
    """Returns the episode that the sampler has recorded, with the last turn's conversation."""
    if not sampler.turns:
        if not (result.reward and result.reward.failure):
            failure = "the episode ended before the model's first turn"
            if sampler.limit == "max_tokens":
                failure += (
                    f": its prompt fills the {sampler.context_tokens} tokens of "
                    "data.max_prompt_tokens and agent.max_tokens"
                )
            elif sampler.limit:
                failure += f", at agent.{sampler.limit}"
            result = replace(result, reward=RewardResult(failure=failure, agent_failed=True))
        return Episode(prompt, [], "", agent=replace(result, messages=[*prompt.messages]), turns=0)
    last = sampler.turns[-1]
    messages = [*map(dict, last.messages or prompt.messages), last.parsed.message]
    prompt_length = _prompt_length(messages, sampler.turns)
    result = replace(
        result, messages=messages, prompt_length=prompt_length, opens_thinking=last.opens_thinking
    )
    samples = sampler.sequences.samples()
    growth = sampler.sequences.response_tokens - sum(sample.scored_tokens for sample in samples)
    episode = Episode(prompt, samples, last.parsed.text, agent=result, context_growth=growth)
    return replace(episode, turns=len(sampler.turns), limit=sampler.limit)


def _prompt_length(messages: Sequence[dict[str, Any]], turns: Sequence[Turn]) -> int:
    """Returns the place of the model's first reply, which a prompt's own examples may resemble."""
    pairs = enumerate(zip(messages, turns[0].messages, strict=False))
    given = next((i for i, (now, first) in pairs if now != first), len(turns[0].messages))
    replies = [_gist(turn.parsed.message) for turn in turns]
    own = (i for i in range(given, len(messages)) if _gist(messages[i]) in replies)
    return next(own, len(messages) - 1)


def _gist(message: dict[str, Any]) -> tuple[Any, ...]:
    """Returns what a message says, since a program's client may return it with other fields."""
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return message["role"], (message.get("content") or "").strip(), calls
