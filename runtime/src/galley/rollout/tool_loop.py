"""The agent that alternates the model's turns with its tools' results and an environment's."""

from contextlib import suppress
from dataclasses import dataclass, replace

from galley.data.encoding import Prompt
from galley.errors import InputError
from galley.rewards.agent_result import AgentResult
from galley.rollout.agents import recorded_episode
from galley.rollout.episode import Episode
from galley.rollout.episode_environment import EnvironmentFailed, EpisodeEnvironment
from galley.rollout.episode_sampler import EpisodeSampler, LimitReached
from galley.rollout.episode_tools import EpisodeTools
from galley.tools.toolbox import Toolbox


@dataclass(frozen=True)
class ToolLoop:
    toolbox: Toolbox
    copies_environment: bool
    """True if a reward takes TRL's `environments`."""

    async def __call__(self, prompt: Prompt, sampler: EpisodeSampler) -> Episode:
        if not (self.toolbox.pool and self.toolbox.environments):
            return await self._play(prompt, sampler, None)
        async with self.toolbox.pool.borrow() as process:
            environment = EpisodeEnvironment(self.toolbox, process, prompt, sampler)
            return await self._play(prompt, sampler, environment)

    async def _play(
        self, prompt: Prompt, sampler: EpisodeSampler, environment: EpisodeEnvironment | None
    ) -> Episode:
        tools, result = EpisodeTools(self.toolbox, environment, prompt, sampler), AgentResult()
        try:
            with sampler.lockstep(), suppress(LimitReached):
                await _converse(prompt, sampler, tools, environment)
            if environment:
                result = await environment.result(with_copy=self.copies_environment)
        except EnvironmentFailed as error:
            result = AgentResult(reward=error.reward)
        episode = recorded_episode(prompt, sampler, result)
        return replace(episode, tool_calls=tools.calls, tool_errors=tools.errors)


async def _converse(
    prompt: Prompt,
    sampler: EpisodeSampler,
    tools: EpisodeTools,
    environment: EpisodeEnvironment | None,
) -> None:
    """Plays turns until one calls no tool and gets no answer from the environment."""
    *earlier, last = prompt.messages
    observation = await environment.reset() if environment else ""
    messages = [*earlier, {**last, "content": last["content"] + observation}]
    while True:
        try:
            turn = (await sampler.chat(messages, prompt.template_arguments)).parsed
        except InputError as error:
            raise error if sampler.error else InputError(f"{prompt.where}: {error}") from None
        messages.append(turn.message)
        if turn.calls:
            sampler.check_limits()  # the model would never see the results
            messages += await tools.run(turn.calls)
            continue
        answer = (
            await environment.get_user_message(turn.message["content"]) if environment else None
        )
        if answer is None:
            return
        messages.append({"role": "user", "content": answer})
