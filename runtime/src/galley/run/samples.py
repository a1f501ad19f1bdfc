"""Writes out episodes as the lines of samples.jsonl."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

from galley.credentials import redacted
from galley.model.tokenizer import ChatTokenizer
from galley.packing.batch import Sample
from galley.rewards.results import RewardResult
from galley.rollout.episode import Episode
from galley.run.step_log import LoggedEpisode, LoggedGroup

ANSWER_CHARACTERS = 10_000


def sample_lines(
    groups: Iterable[LoggedGroup], limit: int | Literal["all"], tokenizer: ChatTokenizer
) -> Iterator[dict[str, Any]]:
    """Yields the lines of the first groups of each set, until that set has `limit` lines."""
    written: Counter[str | None] = Counter()
    for number, group in enumerate(groups):
        prompt = group[0].episode.prompt
        if limit == "all" or written[prompt.set_name] < limit:
            written[prompt.set_name] += len(group)
            place = {"set": prompt.set_name, "source": redacted(prompt.source), "row": prompt.index}
            answer = _reference(prompt.row.get("answer"))
            for logged in group:
                yield place | {"group": number} | _sample_line(logged, answer, tokenizer)


def _sample_line(logged: LoggedEpisode, answer: Any, tokenizer: ChatTokenizer) -> dict[str, Any]:
    episode, result = logged.episode, logged.episode.reward
    line: dict[str, Any] = {
        "prompt": episode.prompt.question,
        "answer": answer,
        "response": episode.response,
        "reward": logged.reward,
        "reward_parts": _as_json(result.parts),
        "correct": result.correct,
        "advantage": logged.advantage,
        "response_tokens": episode.scored_tokens + episode.context_growth,
        "stop_reason": episode.stop_reason,
        "failure": _failure(episode, result),
        "extra": result.extra,
    }
    if agent := episode.agent:
        asked = agent.messages[: agent.prompt_length]
        line["prompt"] = asked[-1]["content"] if asked else line["prompt"]
        line["messages"] = episode.messages
        line["sequences"] = [
            [{"text": text, "trained": trained} for text, trained in text_runs(sample, tokenizer)]
            for sample in episode.samples
        ]
    return {key: _redacted(value) for key, value in line.items()}


def _failure(episode: Episode, result: RewardResult) -> str | None:
    """Says why an episode has no score of its own, or returns None if it has one."""
    if result.failure:
        return result.failure
    if not result.is_unfinished:
        return "no reward applies to it" if result.is_left_out else None
    if episode.limit:
        return f"it is unfinished, since it reached agent.{episode.limit}"
    if episode.is_truncated:
        return "it is unfinished, since it was cut off at max_new_tokens"
    return "it is unfinished, since it never ended its thinking"


def _reference(answer: Any) -> Any:
    """Returns a row's answer as JSON, or the start of a long one, such as a program's tests."""
    answer = _as_json(answer)
    text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
    return answer if len(text) <= ANSWER_CHARACTERS else f"{text[:ANSWER_CHARACTERS]}..."


def _as_json(value: Any) -> Any:
    """Converts what a table may hold and JSON may not, such as dates, decimals and NaN."""
    return json.loads(json.dumps(value, default=str, skipkeys=True), parse_constant=lambda _: None)


def text_runs(sample: Sample, tokenizer: ChatTokenizer) -> Iterator[tuple[str, bool]]:
    """Yields a sample's text in runs, and says of each whether it is trained on."""
    mask = [False] * len(sample.prompt) + sample.loss_mask.tolist()
    pairs = zip([*sample.prompt, *sample.response.tolist()], mask, strict=True)
    for is_trained, run in groupby(pairs, lambda pair: pair[1]):
        yield tokenizer.decode([token for token, _ in run], special=True), is_trained


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return redacted(value) if isinstance(value, str) else value
