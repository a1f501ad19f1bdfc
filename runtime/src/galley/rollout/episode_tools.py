"""Runs one episode's tool calls, and turns their faults into messages for the model."""

import asyncio
from collections.abc import Sequence
from typing import Any

from galley.data.encoding import Prompt
from galley.family.tool_calls import ToolCall, tool_name
from galley.rollout.episode_environment import EpisodeEnvironment
from galley.rollout.episode_sampler import EpisodeSampler
from galley.seeds import derive_seed
from galley.tools.pool import CallFailed, ToolProcess
from galley.tools.results import ToolResult
from galley.tools.toolbox import Toolbox
from galley.tools.worker import ToolRequest, ToolWorker

LONGEST_TOKEN_CHARACTERS = 256
RESTARTED = "The environment has started again from the beginning."


class EpisodeTools:
    """Calls tools in the environment's process, or without one in a borrowed process each."""

    def __init__(
        self,
        toolbox: Toolbox,
        environment: EpisodeEnvironment | None,
        prompt: Prompt,
        sampler: EpisodeSampler,
    ) -> None:
        self._toolbox, self._environment, self._sampler = toolbox, environment, sampler
        self._settings, self._where = toolbox.settings, prompt.where
        offered = prompt.template_arguments.get("tools", ())
        self._offered = [tool_name(tool) for tool in offered]
        self.calls = self.errors = 0

    async def run(self, calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
        """Returns a message for each call. They overlap, unless they share an environment."""
        runs = (self._result(call, self.calls + index) for index, call in enumerate(calls))
        results = [await run for run in runs] if self._environment else await asyncio.gather(*runs)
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
        if toolbox.mcp and call.name in map(tool_name, toolbox.mcp.schemas):
            with clock.running():
                result = await toolbox.mcp.call(call.name, call.arguments, seconds)
            if result.is_error:
                toolbox.warn_once(call.name, "error", f"gave {result.text:.500}", self._where)
            return result
        characters = LONGEST_TOKEN_CHARACTERS * (self._settings.max_tool_tokens + 1)
        seed = derive_seed(self._sampler.seed, "call", number)
        arguments = call.name, call.arguments, characters
        request = ToolRequest(ToolWorker.call_tool, arguments, seed, seconds)
        if self._environment:
            return await self._in_environment(self._environment, call.name, request)
        assert toolbox.pool is not None
        async with toolbox.pool.borrow() as process:
            return await self._in_process(process, call.name, request)

    async def _in_environment(
        self, environment: EpisodeEnvironment, name: str, request: ToolRequest
    ) -> ToolResult:
        if environment.process.is_alive:
            result = await self._in_process(environment.process, name, request)
            if environment.process.is_alive:
                return result
        await environment.restart()
        return ToolResult.error(f"The tool crashed or hung. {RESTARTED}")

    async def _in_process(
        self, process: ToolProcess, name: str, request: ToolRequest
    ) -> ToolResult:
        try:
            with self._sampler.clock.running():
                return ToolResult(await process.run(request))
        except CallFailed as error:
            self._toolbox.warn_once(name, error.kind, error.cause, self._where)
            if error.timed_out and not self._environment:
                process.kill()  # or the threads and processes that the call started would pile up
            return ToolResult.error(str(error))
