"""Runs one episode's tool calls and its environment, and turns their faults into messages."""

import asyncio
from collections.abc import Sequence
from typing import Any

from galley.data.encoding import Prompt
from galley.errors import InputError
from galley.family.tool_calls import ToolCall
from galley.recipe.agent import Agent
from galley.rewards.results import RewardResult
from galley.rollout.episode_sampler import EpisodeSampler
from galley.seeds import derive_seed
from galley.tools.loading import Function
from galley.tools.pool import CallFailed, ToolProcess
from galley.tools.results import ToolResult
from galley.tools.toolbox import ENVIRONMENT_COLUMN, Toolbox
from galley.tools.worker import Job, Worker

LONGEST_TOKEN_CHARACTERS = 256
RESTARTED = " The environment has started again from the beginning."


class EnvironmentFailed(Exception):
    """One of the methods that Galley itself calls has failed, so the episode cannot go on."""

    def __init__(self, method: str, error: CallFailed) -> None:
        failure = f"agent.environment's {method} {error.cause}"
        self.reward = RewardResult(failure=failure, timed_out=error.timed_out, agent_failed=True)


class EpisodeTools:
    def __init__(
        self,
        toolbox: Toolbox,
        settings: Agent,
        prompt: Prompt,
        sampler: EpisodeSampler,
        process: ToolProcess | None,
    ) -> None:
        """An episode with an environment keeps one `process`. Others borrow one for each call."""
        self._toolbox, self._settings, self._prompt = toolbox, settings, prompt
        self._sampler, self._process = sampler, process
        self._name = toolbox.environment_name(prompt.row)
        self.environment = toolbox.environments.get(self._name)
        offered = prompt.template_arguments.get("tools", ())
        self._offered = [tool.get("function", tool)["name"] for tool in offered]
        self.calls = self.errors = 0

    async def reset(self) -> str:
        """Resets the environment, and returns its first observation."""
        hidden = () if self._name is None else (ENVIRONMENT_COLUMN,)
        row = {key: value for key, value in self._prompt.row.items() if key not in hidden}
        return await self._hook(Worker.reset, self._name, row) or ""

    async def get_user_message(self, reply: str) -> str | None:
        message: str | None = await self._hook(Worker.get_user_message, reply)
        return message

    async def get_reward(self) -> RewardResult | None:
        reward: RewardResult | None = await self._hook(Worker.get_reward)
        return reward

    async def copy_environment(self) -> bytes:
        pickled: bytes = await self._run_hook(Worker.copy_environment)
        return pickled

    async def run(self, calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
        """Returns a message for each call. They overlap, unless they share an environment."""
        runs = (self._result(call, self.calls + index) for index, call in enumerate(calls))
        results = [await run for run in runs] if self._process else await asyncio.gather(*runs)
        self.calls += len(calls)
        self.errors += sum(result.is_error for result in results)
        pairs = zip(calls, results, strict=True)
        return [{"role": "tool", "name": call.name, "content": r.text} for call, r in pairs]

    async def _result(self, call: ToolCall, number: int) -> ToolResult:
        result = await self._call(call, number)
        text = self._sampler.tokenizer.truncate(result.text, self._settings.max_tool_tokens)
        return result if text == result.text else ToolResult(text, is_error=True)

    async def _call(self, call: ToolCall, number: int) -> ToolResult:
        toolbox, clock = self._toolbox, self._sampler.clock
        if call.problem:
            return ToolResult.error(call.problem)
        if call.name not in self._offered:
            return ToolResult.error(f"Tool {call.name} not found.")
        if (seconds := min(self._settings.tool_seconds, clock.seconds_left)) <= 0:
            return ToolResult.error("The episode ran out of time.")
        if toolbox.mcp and any(call.name == s["function"]["name"] for s in toolbox.mcp.schemas):
            with clock.running():
                return await toolbox.mcp.call(call.name, call.arguments, seconds)
        characters = LONGEST_TOKEN_CHARACTERS * (self._settings.max_tool_tokens + 1)
        seed = derive_seed(self._sampler.seed, "call", number)
        job = Job(Worker.call_tool, (call.name, call.arguments, characters), seed, seconds)
        if self._process is None:
            assert toolbox.pool is not None
            async with toolbox.pool.borrow() as process:
                return await self._run_tool(process, job)
        if not self._process.is_alive:  # something else has killed it
            result = ToolResult.error("The tool was not called." + RESTARTED)
        else:
            result = await self._run_tool(self._process, job)
        if not self._process.is_alive:
            await self.reset()
        return result

    async def _run_tool(self, process: ToolProcess, job: Job) -> ToolResult:
        try:
            with self._sampler.clock.running():
                return ToolResult(await process.run(job))
        except InputError as error:
            return ToolResult.error(str(error))
        except CallFailed as error:
            has_lost_state = process is self._process and not process.is_alive
            return ToolResult.error(f"{error}{RESTARTED * has_lost_state}")

    async def _hook(self, method: Function, *arguments: Any) -> Any:
        """Calls a method of the environment, and returns None if there is none of that name."""
        if self.environment and method.__name__ in self.environment.hooks:
            return await self._run_hook(method, *arguments)
        return None

    async def _run_hook(self, method: Function, *arguments: Any) -> Any:
        name, process = method.__name__, self._process
        assert process is not None
        turn = 0 if method is Worker.reset else len(self._sampler.turns)
        seed = derive_seed(self._sampler.seed, name, turn)
        try:
            if method is not Worker.reset and not process.is_alive:
                raise CallFailed("", "was not called, since its process had ended")
            with self._sampler.clock.running():
                return await process.run(
                    Job(method, arguments, seed, self._settings.timeout_seconds)
                )
        except CallFailed as error:
            raise EnvironmentFailed(name, error) from None
        except InputError as error:
            raise InputError(f"{self._prompt.where}: agent.environment's {name} {error}.") from None
