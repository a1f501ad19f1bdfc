"""Starts the agent that a recipe asks for."""

from collections.abc import Iterator
from contextlib import contextmanager

from galley.cluster.event_loop import EventLoop
from galley.recipe import Recipe
from galley.rewards.scorer import Scorer
from galley.rollout.agents import Agent, single_turn
from galley.rollout.episode_sampler import Limits
from galley.rollout.tool_loop import ToolLoop
from galley.tools.toolbox import Toolbox


@contextmanager
def open_agent(
    recipe: Recipe, toolbox: Toolbox, scorer: Scorer, loop: EventLoop
) -> Iterator[Agent]:
    settings = recipe.agent
    if not settings.is_set:
        yield single_turn
    elif not settings.function:
        yield ToolLoop(toolbox, scorer.takes_environments)
    else:
        from galley.rollout.endpoint.server import Endpoint  # only programs need aiohttp
        from galley.rollout.program import Program

        assert toolbox.pool is not None
        endpoint = Endpoint(settings.host, recipe.model.path)
        loop.submit(endpoint.start()).result()
        try:
            yield Program(settings, toolbox.pool, endpoint, recipe.reward.function is None)
        finally:
            loop.submit(endpoint.close()).result()


def episode_limits(recipe: Recipe, vocabulary: int) -> Limits:
    return Limits(
        turns=recipe.agent.max_turns,
        tokens=recipe.longest_response,
        context_tokens=recipe.data.max_prompt_tokens + recipe.longest_response,
        seconds=recipe.agent.timeout_seconds,
        vocabulary=vocabulary,
        # An asynchronous run depends on timing anyway, so waiting would gain it nothing.
        stall_seconds=0 if recipe.rollout.max_staleness else recipe.agent.max_stall_seconds,
    )
