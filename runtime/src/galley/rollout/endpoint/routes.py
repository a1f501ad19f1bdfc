"""Answers the requests of one episode from its sampler."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, TypeVar

from aiohttp import web

from galley.errors import InputError
from galley.rollout.endpoint.requests import ChatRequest, GenerateRequest
from galley.rollout.endpoint.responses import Ids, chat_chunks, chat_completion, generation
from galley.rollout.episode_sampler import EpisodeSampler

T = TypeVar("T")

RECIPE_DECIDES = "the recipe decides how tokens are drawn"
NO_SUCH_ARGUMENT = "the chat template has no such argument"


class Routes:
    """Holds one episode's handlers. Each takes the body of a request."""

    def __init__(
        self,
        sampler: EpisodeSampler,
        template_arguments: Mapping[str, Any],
        model_name: str,
        warn_ignored: Callable[[Iterable[str], str], None],
    ) -> None:
        self._sampler, self._template_arguments = sampler, template_arguments
        self._model_name, self._warn_ignored, self._ids = model_name, warn_ignored, Ids()

    async def models(self, body: bytes) -> web.Response:
        card = {"id": self._model_name, "object": "model", "created": 0, "owned_by": "galley"}
        length = {"max_model_len": self._sampler.context_tokens}
        return web.json_response({"object": "list", "data": [card | length]})

    async def chat_completions(self, body: bytes) -> web.Response:
        request = ChatRequest.model_validate_json(body)
        self._warn_ignored(request.ignored_fields(self._sampler.params), RECIPE_DECIDES)
        messages, arguments = request.template_messages(), self._arguments(request)
        limit, stop = request.max_completion_tokens or request.max_tokens, request.stop
        self._sampler.check_limits(request.n)
        turns = await _repeat(
            lambda: self._sampler.chat(messages, arguments, max_new_tokens=limit, stop=stop),
            request.n,
        )
        spell = self._spell if request.logprobs else None
        completion = chat_completion(turns, self._model_name, self._ids, spell)
        if not request.stream:
            return web.json_response(completion)
        chunks = chat_chunks(completion, include_usage=request.stream_options.include_usage)
        events = "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))
        return web.Response(text=events, content_type="text/event-stream")

    async def generate(self, body: bytes) -> web.Response:
        request = GenerateRequest.model_validate_json(body)
        asked, params = request.sampling_params, self._sampler.params
        for part in (request, asked):
            self._warn_ignored(part.ignored_fields(params), RECIPE_DECIDES)
        if others := sorted({*asked.stop_token_ids} - params.stop_ids):
            raise InputError(
                f"stop_token_ids holds {others!s:.80}, but the model stops at "
                f"{sorted(params.stop_ids)}. Does the client use this model's tokenizer?"
            )
        tokens, limit = tuple(request.token_ids), asked.max_tokens
        self._sampler.check_limits(asked.n)
        trajectories = await _repeat(
            lambda: self._sampler.sample(tokens, max_new_tokens=limit, stop=asked.stop), asked.n
        )
        return web.json_response(generation(trajectories, self._ids))

    def _spell(self, token: int) -> str:
        return self._sampler.tokenizer.decode([token], special=True)

    def _arguments(self, request: ChatRequest) -> dict[str, Any]:
        """Returns the chat template's arguments. Only the request says which tools there are."""
        given, takes = dict(request.chat_template_kwargs), self._sampler.tokenizer.template.takes
        if "tools" in given:
            raise InputError("Give tools in the request's 'tools', not in chat_template_kwargs.")
        if request.reasoning_effort:
            given.setdefault("reasoning_effort", request.reasoning_effort)
        self._warn_ignored([name for name in given if not takes(name)], NO_SUCH_ARGUMENT)
        arguments = {**self._template_arguments, **{n: v for n, v in given.items() if takes(n)}}
        arguments.pop("tools", None)
        return arguments | ({"tools": tools} if (tools := request.offered_tools()) else {})


async def _repeat(sample: Callable[[], Coroutine[Any, Any, T]], times: int) -> list[T]:
    """Samples several times at once. If one fails, the others are cancelled."""
    tasks = [asyncio.create_task(sample()) for _ in range(times)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
