"""Drives one episode's instance of the user's environment, in a process that it has to itself."""

from typing import Any

from galley.data.encoding import Prompt
from galley.errors import InputError
from galley.rewards.agent_result import AgentResult, EnvironmentCopy
from galley.rewards.results import UNFINISHED, RewardResult
from galley.rollout.episode_sampler import EpisodeSampler
from galley.seeds import derive_seed
from galley.tools.loading import Function
from galley.tools.pool import CallFailed, ToolProcess
from galley.tools.toolbox import ENVIRONMENT_COLUMN, Toolbox
from galley.tools.worker import ToolRequest, ToolWorker


class EnvironmentFailed(Exception):
    """One of the methods that Galley itself calls has failed, so the episode cannot go on."""

    def __init__(self, cause: str, *, timed_out: bool = False) -> None:
        failure = f"agent.environment's {cause}"
        self.reward = RewardResult(failure=failure, timed_out=timed_out, agent_failed=True)


class EpisodeEnvironment:
    def __init__(
        self, toolbox: Toolbox, process: ToolProcess, prompt: Prompt, sampler: EpisodeSampler
    ) -> None:
        self.process, self._prompt, self._sampler = process, prompt, sampler
        self._name, self._settings = toolbox.environment_name(prompt.row), toolbox.settings
        self._info = toolbox.environments[self._name]
        self._has_lost_state = False

    async def reset(self) -> str:
        """Resets the environment, and returns its first observation."""
        hidden = () if self._name is None else (ENVIRONMENT_COLUMN,)
        row = {key: value for key, value in self._prompt.row.items() if key not in hidden}
        observation: str = await self._call("reset", ToolWorker.reset, self._name, row)
        return observation

    async def restart(self) -> None:
        """Begins the same task again, after the process was lost."""
        self._has_lost_state = True
        await self.reset()

    async def get_user_message(self, reply: str) -> str | None:
        if not self._info.answers_as_user:
            return None
        message: str | None = await self._call("get_user_message", ToolWorker.answer, reply)
        return message

    async def result(self, *, with_copy: bool) -> AgentResult:
        """Returns the environment's reward, and if asked a copy of it for the other rewards."""
        reward = copy = None
        if with_copy:
            file = str(self._settings.environment).rpartition(":")[0]
            copy = EnvironmentCopy(file, await self._call("copy", ToolWorker.copy_environment))
        if self._info.has_reward:
            reward = await self._call("get_reward", ToolWorker.get_reward)
        # The new state has forgotten the model's mistakes, so its score would reward a crash.
        if self._has_lost_state and (reward or copy):
            reward = UNFINISHED
        return AgentResult(reward=reward, label=self._info.class_name, environment=copy)

    async def _call(self, name: str, method: Function, *arguments: Any) -> Any:
        if name != "reset" and not self.process.is_alive:
            raise EnvironmentFailed(f"process had ended before {name}")
        turn = 0 if name == "reset" else len(self._sampler.turns)
        seed = derive_seed(self._sampler.seed, name, turn)
        request = ToolRequest(method, arguments, seed, self._settings.timeout_seconds)
        try:
            with self._sampler.clock.running():
                return await self.process.run(request)
        except CallFailed as error:
            raise EnvironmentFailed(f"{name} {error.cause}", timed_out=error.timed_out) from None
        except InputError as error:
            raise InputError(f"{self._prompt.where}: agent.environment's {name} {error}.") from None
