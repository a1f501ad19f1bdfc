"""Writes out episodes as the lines of samples.jsonl."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from galley.credentials import redacted
from galley.model.tokenizer import ChatTokenizer
from galley.packing.batch import Sample
from galley.rollout.episode import Episode


def sample_line(episode: Episode, reward: float, tokenizer: ChatTokenizer) -> dict[str, Any]:
    """Returns an episode's line. Its reward is NaN if it was left out."""
    texts: dict[str, Any] = {"prompt": episode.prompt.question, "response": episode.response}
    if agent := episode.agent:
        asked = agent.messages[: agent.prompt_length]
        texts["prompt"] = asked[-1]["content"] if asked else texts["prompt"]
        texts["messages"] = episode.messages
        texts["sequences"] = [
            [{"text": text, "trained": trained} for text, trained in text_runs(sample, tokenizer)]
            for sample in episode.samples
        ]
    outcome = {"reward": reward, "stop_reason": episode.stop_reason, "extra": episode.reward.extra}
    return {key: _redacted(value) for key, value in texts.items()} | outcome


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
