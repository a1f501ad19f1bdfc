"""The agent that runs the user's own program against an endpoint, and records what it asks."""

import asyncio
import logging
from dataclasses import dataclass, field, replace

from galley.credentials import redacted
from galley.data.encoding import Prompt
from galley.errors import InputError
from galley.recipe.agent import Agent
from galley.rewards.agent_result import AgentResult
from galley.rewards.results import UNFINISHED, RewardResult
from galley.rollout.agents import recorded_episode
from galley.rollout.endpoint.server import Endpoint
from galley.rollout.episode import Episode
from galley.rollout.episode_sampler import EpisodeSampler, LimitReached
from galley.tools.pool import CallFailed, ToolPool, ToolProcess
from galley.tools.worker import ToolRequest, ToolWorker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Program:
    settings: Agent
    pool: ToolPool
    endpoint: Endpoint
    must_score: bool
    """True if the recipe has no reward function for an episode whose program returns None."""
    _warned: set[str] = field(default_factory=set)

    async def __call__(self, prompt: Prompt, sampler: EpisodeSampler) -> Episode:
        async with self.pool.borrow() as process:
            with (
                sampler.lockstep(),
                self.endpoint.serve(sampler, prompt.template_arguments) as base_url,
                sampler.clock.running(),
            ):
                reward = await self._run(process, prompt, sampler, base_url)
        if sampler.error:
            raise sampler.error
        label = str(self.settings.function).rpartition(":")[2]
        episode = recorded_episode(prompt, sampler, AgentResult(reward=reward, label=label))
        calls = [call for turn in sampler.turns for call in turn.parsed.calls]
        malformed = sum(bool(call.problem) for call in calls)
        return replace(episode, tool_calls=len(calls), tool_errors=malformed)

    async def _run(
        self, process: ToolProcess, prompt: Prompt, sampler: EpisodeSampler, base_url: str
    ) -> RewardResult | None:
        """Returns the program's reward, which is unfinished if a limit kept it from returning."""
        request = ToolRequest(ToolWorker.run_program, (prompt.row, base_url), sampler.seed)
        task = asyncio.ensure_future(process.run(request))
        try:
            while not task.done() and sampler.clock.seconds_left > 0:  # sampling stops the clock
                await asyncio.wait([task], timeout=sampler.clock.seconds_left)
        finally:
            if task.cancel():
                await asyncio.wait([task])  # it kills the process, which is then free to be lent
        if task.cancelled():
            sampler.limit = "timeout_seconds"
            return UNFINISHED
        try:
            reward: RewardResult | None = task.result()
        except CallFailed as error:
            return self._after_failure(error, prompt, sampler)
        except InputError as error:
            raise InputError(f"{prompt.where}: agent.function {error}.") from None
        if reward is None and self.must_score:
            failure = "agent.function returned None, and reward.function is null"
            return RewardResult(failure=failure, agent_failed=True)
        return reward

    def _after_failure(
        self, error: CallFailed, prompt: Prompt, sampler: EpisodeSampler
    ) -> RewardResult:
        if limit := LimitReached.key_in(str(error)):
            sampler.limit = limit
        elif not sampler.limit:
            return RewardResult(failure=f"agent.function {error.cause}", agent_failed=True)
        elif error.kind not in self._warned:  # a client may reword the limit, but it may be a bug
            self._warned.add(error.kind)
            logger.warning(
                "After it reached agent.%s, agent.function %s, first at %s. Such an episode gets "
                "reward.failure_score.",
                *(sampler.limit, repr(redacted(error.cause))[1:-1], prompt.where),
            )
        return UNFINISHED
