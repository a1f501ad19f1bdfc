"""Agents. An agent is a coroutine function that plays one episode against the sampler."""

from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from galley.data.encoding import Prompt
from galley.rewards.agent_result import AgentResult
from galley.rewards.results import RewardResult
from galley.rollout.episode import Episode
from galley.rollout.episode_sampler import EpisodeSampler

Agent = Callable[[Prompt, EpisodeSampler], Coroutine[Any, Any, Episode]]


async def single_turn(prompt: Prompt, sampler: EpisodeSampler) -> Episode:
    """Asks for one reply to the prompt."""
    reply = await sampler.sample(prompt.tokens)
    return Episode(prompt, [reply], sampler.turns[-1].parsed.text)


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
    replies = [turn.parsed.message for turn in sampler.turns]
    own = (i for i, m in enumerate(messages) if any(_is_same(m, reply) for reply in replies))
    result = replace(
        result, messages=messages, prompt_length=next(own), opens_thinking=last.opens_thinking
    )
    samples = sampler.sequences.samples()
    growth = sampler.sequences.response_tokens - sum(sample.scored_tokens for sample in samples)
    episode = Episode(prompt, samples, last.parsed.text, agent=result, context_growth=growth)
    return replace(episode, turns=len(replies), limit=sampler.limit)


def _is_same(message: dict[str, Any], reply: dict[str, Any]) -> bool:
    """Compares loosely, since a program's client may return a reply with other fields."""
    return all(
        form(message.get(key) or "") == form(reply.get(key) or "")
        for key, form in (("role", str), ("content", str.strip), ("tool_calls", len))
    )
