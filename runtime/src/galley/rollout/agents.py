"""Agents. An agent is a coroutine function that plays one episode against the sampler."""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from galley.data.encoding import Prompt
from galley.model.tokenizer import ChatTokenizer
from galley.rollout.episode import Episode
from galley.sampler.base import Trajectory

Generate = Callable[[Sequence[int]], Awaitable[Trajectory]]
"""Samples a continuation of these tokens, with the episode's own sampling settings and seed."""

Agent = Callable[[Prompt, Generate], Coroutine[Any, Any, Episode]]


async def single_turn(tokenizer: ChatTokenizer, prompt: Prompt, generate: Generate) -> Episode:
    """Asks for one reply to the prompt."""
    reply = await generate(prompt.tokens)
    tokens = reply.response[:-1] if reply.stop_reason == "stop" else reply.response
    return Episode(prompt, [reply], tokenizer.decode(tokens.tolist()))
