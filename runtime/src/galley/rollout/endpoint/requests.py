"""Defines the requests that the endpoint takes, and what it does about their other fields."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from galley.data.messages import read_turns
from galley.errors import InputError
from galley.sampler.engine import SamplingParams

WITHOUT_EFFECT = {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention", "cache_salt", "priority"}
WITHOUT_EFFECT |= {"request_id", "skip_special_tokens", "routed_experts_prompt_start"}
"""These fields would not change an answer, so ignoring them needs no warning."""

SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "audio": (),
    "chat_template": (),
    "content_parts": ([],),
    "continue_final_message": (False,),
    "echo": (False,),
    "features": (),
    "function_call": (),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "ignore_eos": (False,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True,),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "stream": (False,),  # on the token-in route
    "structured_outputs": (),
    "tool_choice": ("auto", "none"),
    "top_logprobs": (0,),
    "web_search_options": (),
}
"""Any other value of these fields is refused, since ignoring it would change what was asked."""

Count = Annotated[int, Field(ge=1)]
Stop = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Body(BaseModel):
    """Describes an object in a request, and keeps the fields that it does not declare."""

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}

    def ignored_fields(self, params: SamplingParams) -> Iterator[str]:
        """Yields the fields that ask in vain for other sampling, and raises for the unsupported."""
        in_force: dict[str, tuple[Any, ...]] = {
            "temperature": (params.temperature,),
            "top_p": (params.top_p,),
            "top_k": (params.top_k,) if params.top_k else (-1, 0),
            "repetition_penalty": (1,),
            "logit_bias": ({},),
            **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p"), (0,)),
        }
        for name, value in (self.model_extra or {}).items():
            if name in SUPPORTED_VALUES:
                _require_supported(name, value)
            elif name not in WITHOUT_EFFECT and value not in in_force.get(name, ()):
                yield name


def _require_supported(name: str, value: Any) -> None:
    if value not in (supported := SUPPORTED_VALUES[name]):
        choices = "".join(f", or give {json.dumps(choice)}" for choice in supported)
        raise InputError(
            f"Galley does not support {name}={json.dumps(value):.80}. Leave it out{choices}."
        )


class Sampling(Body):
    """Holds the fields on sampling that both routes honour."""

    max_tokens: Count | None = None
    stop: Stop = Field(default_factory=list)
    n: Annotated[int, Field(ge=1, le=128)] = 1


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]


class StreamOptions(Body):
    include_usage: bool = False


class ChatRequest(Sampling):
    """Asks for the assistant's next turn."""

    messages: Annotated[list[Message], Field(min_length=1)]
    tools: list[dict[str, Any]] = Field(default_factory=list)
    max_completion_tokens: Count | None = None
    reasoning_effort: str | None = None
    logprobs: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def offered_tools(self) -> list[dict[str, Any]]:
        """Returns the tools that the model is shown."""
        for index, tool in enumerate(self.tools):
            function = tool.get("function") if tool.get("type") == "function" else None
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise InputError(
                    f"tools.{index} must have the type 'function', and a 'function' with a 'name'."
                )
        return [] if (self.model_extra or {}).get("tool_choice") == "none" else self.tools

    def template_messages(self) -> list[dict[str, Any]]:
        """Returns the messages in the form that chat templates expect."""
        given = [message.model_dump() for message in self.messages]
        for message in given:
            if message["role"] == "assistant":  # clients turn an empty reply into null
                message.setdefault("content", "")
        messages = []
        for turn in read_turns(given, "messages"):
            optional = {
                "reasoning_content": turn.thinking,
                "tool_calls": list(turn.tool_calls),
                "name": turn.extra.get("name"),
                "tool_call_id": turn.extra.get("tool_call_id"),
            }
            present = {key: value for key, value in optional.items() if value}
            messages.append({"role": turn.role, "content": turn.content, **present})
        return messages


class TokenSampling(Sampling):
    stop_token_ids: list[int] = Field(default_factory=list)
    logprobs: Annotated[int, Field(ge=0, le=1)] = 0


class GenerateRequest(Body):
    """Asks for the tokens that follow the given ones, as vLLM's token-in route does."""

    token_ids: Annotated[list[int], Field(min_length=1)]
    sampling_params: TokenSampling = TokenSampling()
