"""The agent that alternates the model's turns with its tools' results and an environment's."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from galley.data.encoding import Prompt
from galley.errors import InputError
from galley.recipe.agent import Agent
from galley.rewards.agent_result import AgentResult, EnvironmentCopy
from galley.rollout.agents import recorded_episode
from galley.rollout.episode import Episode
from galley.rollout.episode_sampler import EpisodeSampler, LimitReached
from galley.rollout.episode_tools import EnvironmentFailed, EpisodeTools
from galley.tools.toolbox import Toolbox


@dataclass(frozen=True)
class ToolLoop:
    settings: Agent
    toolbox: Toolbox
    copies_environment: bool
    """True if a reward takes TRL's `environments`."""

    async def __call__(self, prompt: Prompt, sampler: EpisodeSampler) -> Episode:
        pool, stall_seconds = self.toolbox.pool, self.settings.max_stall_seconds
        own_process = pool.borrow() if pool and self.toolbox.environments else nullcontext()
        async with own_process as process:
            tools = EpisodeTools(self.toolbox, self.settings, prompt, sampler, process)
            try:
                with sampler.expecting_turns(stall_seconds), suppress(LimitReached):
                    await _converse(prompt, sampler, tools)
                result = await self._result(tools)
            except EnvironmentFailed as error:
                result = AgentResult(reward=error.reward)
        episode = recorded_episode(prompt, sampler, result)
        return replace(episode, tool_calls=tools.calls, tool_errors=tools.errors)

    async def _result(self, tools: EpisodeTools) -> AgentResult:
        if tools.environment is None:
            return AgentResult()
        reward, copy = await tools.get_reward(), None
        if self.copies_environment:
            file = str(self.settings.environment).rpartition(":")[0]
            copy = EnvironmentCopy(file, await tools.copy_environment())
        return AgentResult(reward=reward, label=tools.environment.class_name, environment=copy)


async def _converse(prompt: Prompt, sampler: EpisodeSampler, tools: EpisodeTools) -> None:
    """Plays turns until one calls no tool and gets no answer from the environment."""
    *earlier, last = prompt.messages
    messages = [*earlier, {**last, "content": last["content"] + await tools.reset()}]
    while True:
        try:
            turn = (await sampler.chat(messages, prompt.template_arguments)).parsed
        except InputError as error:
            raise error if sampler.error else InputError(f"{prompt.where}: {error}") from None
        messages.append(turn.message)
        if turn.calls:
            sampler.check_limits()  # the model would never see the results
            messages += await tools.run(turn.calls)
        elif (answer := await tools.get_user_message(turn.message["content"])) is not None:
            messages.append({"role": "user", "content": answer})
        else:
            return
