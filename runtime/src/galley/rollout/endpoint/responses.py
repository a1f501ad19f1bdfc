"""Writes what was sampled in the forms that OpenAI's and vLLM's clients read."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from galley.rollout.episode_sampler import Turn
from galley.sampler.base import Trajectory

Json = dict[str, Any]
Spell = Callable[[int], str]


class Ids:
    """Names an episode's replies and calls after their tokens, so that a run repeats exactly."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def new(self, trajectory: Trajectory) -> str:
        tokens = str((trajectory.prompt, trajectory.response.tolist()))
        digest = hashlib.sha256(tokens.encode()).hexdigest()[:16]
        self._uses[digest] += 1  # the same reply may be sampled twice, and ids must differ
        return f"{digest}{self._uses[digest]}"


def chat_completion(turns: Sequence[Turn], model: str, ids: Ids, spell: Spell | None) -> Json:
    """Returns a choice for each turn. With `spell`, each has its tokens' log-probabilities."""
    choices = []
    for index, turn in enumerate(turns):
        message = _message(turn, ids)
        reason: str = turn.trajectory.stop_reason
        if reason == "stop" and "tool_calls" in message:
            reason = "tool_calls"
        choices.append(
            {
                "index": index,
                "message": message,
                "logprobs": _logprobs(turn.trajectory, spell) if spell else None,
                "finish_reason": reason,
            }
        )
    return {
        "id": f"chatcmpl-{ids.new(turns[0].trajectory)}",
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": choices,
        "usage": _usage([turn.trajectory for turn in turns]),
    }


def chat_chunks(completion: Json, *, include_usage: bool) -> Iterator[Json]:
    """Yields a finished completion as a stream: each choice's message, and then its end."""
    head = {**completion, "object": "chat.completion.chunk", "usage": None}
    for choice in completion["choices"]:
        delta, index = dict(choice["message"]), choice["index"]
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": place, **call} for place, call in enumerate(calls)]
        for part in (
            {"delta": {"role": delta.pop("role")}},
            {"delta": delta, "logprobs": choice["logprobs"]},
            {"delta": {}, "finish_reason": choice["finish_reason"]},
        ):
            yield {**head, "choices": [{"index": index, "finish_reason": None, **part}]}
    if include_usage:
        yield {**head, "choices": [], "usage": completion["usage"]}


def generation(trajectories: Sequence[Trajectory], ids: Ids) -> Json:
    choices = [
        {
            "index": index,
            "token_ids": trajectory.response.tolist(),
            # Clients of vLLM 0.23 read the id from `token`, and those of 0.35 from `token_id`.
            "logprobs": _logprobs(trajectory, "token_id:{}".format),
            "finish_reason": trajectory.stop_reason,
        }
        for index, trajectory in enumerate(trajectories)
    ]
    usage = _usage(trajectories)
    return {"request_id": ids.new(trajectories[0]), "choices": choices, "usage": usage}


def _message(turn: Turn, ids: Ids) -> Json:
    message = dict(turn.parsed.message)
    if thinking := message.get("reasoning_content"):
        message["reasoning"] = thinking  # clients read one name or the other
    if calls := message.pop("tool_calls", None):
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            {
                "id": f"call_{ids.new(turn.trajectory)}",
                "type": "function",
                "function": {
                    "name": call["function"]["name"],
                    "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
                },
            }
            for call in calls
        ]
    return message


def _logprobs(trajectory: Trajectory, spell: Spell) -> Json:
    pairs = zip(trajectory.response.tolist(), trajectory.log_probs.tolist(), strict=True)
    entries = [
        {"token": spell(token), "token_id": token, "logprob": value, "top_logprobs": []}
        for token, value in pairs
    ]
    return {"content": entries}


def _usage(trajectories: Sequence[Trajectory]) -> Json:
    prompt = len(trajectories[0].prompt)
    sampled = sum(len(trajectory.response) for trajectory in trajectories)
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
