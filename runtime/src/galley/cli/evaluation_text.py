"""Puts the result of `galley eval`, and a comparison of two, into lines or JSON."""

from collections.abc import Iterator, Mapping
from typing import Any

from galley.journal import with_nulls
from galley.ops.comparison import Comparison, Pair, SetComparison, changed_prompts
from galley.ops.evaluation import Evaluation, SetSettings

SHOWN_PROMPTS, PROMPT_CHARACTERS = 3, 60


def evaluation_lines(evaluation: Evaluation) -> Iterator[str]:
    """Yields the metrics over all the rows, and then each set's rates with their intervals."""
    yield evaluation.model
    metrics = evaluation.metrics
    of_sets = tuple(f"val/{each.name}/" for each in evaluation.sets if each.name)
    for name, value in metrics.items():
        is_estimate = "pass@" in name or name.startswith("val/accuracy_")
        if not (is_estimate or name.startswith(of_sets)):
            yield f"  {name:24}{value:.4g}"
    for each in evaluation.sets:
        prefix = f"val/{each.name}/" if each.name else "val/"
        own = {k.removeprefix(prefix): v for k, v in metrics.items() if k.startswith(prefix)}
        yield from ("", *_set_lines(each, own))


def _set_lines(settings: SetSettings, metrics: Mapping[str, float]) -> Iterator[str]:
    how = f"temperature {settings.temperature:g}" if settings.temperature else "greedy"
    how += f", top-k {settings.top_k}" if settings.top_k and settings.temperature else ""
    how += f", top-p {settings.top_p:g}" if settings.top_p < 1 and settings.temperature else ""
    each = f" x {settings.samples} samples" if settings.samples > 1 else ""
    yield (
        f"{settings.name or 'Validation'}: {settings.prompts} prompts{each}, {how}, "
        f"{metrics['truncated']:.0%} cut off at {settings.max_new_tokens} tokens"
    )
    for name in (name for name in metrics if f"{name}_low" in metrics and "/" not in name):
        label = _label(name, {settings.samples})
        low, high = metrics[f"{name}_low"], metrics[f"{name}_high"]
        yield f"  {label:10}{metrics[name]:7.1%}   95% interval {low:.1%} to {high:.1%}"
    for name, label in {"reward": "reward", "loss": "loss", "response_tokens": "length"}.items():
        if settings.name and name in metrics:  # a set without a name has them above
            yield f"  {label:10}{metrics[name]:7.{0 if label == 'length' else 3}f}"
    if left_out := metrics.get("left_out"):
        yield f"  {left_out:.1%} of the answers got no score, so the rates leave them out."


def _label(metric: str, sizes: set[int]) -> str:
    """Calls the accuracy avg@k, if all the groups have the same k of several samples."""
    return f"avg@{max(sizes)}" if metric == "accuracy" and 1 < min(sizes) == max(sizes) else metric


def comparison_lines(comparison: Comparison) -> Iterator[str]:
    yield f"A: {comparison.first.model}"
    yield f"B: {comparison.second.model}"
    for each in comparison.sets:
        yield from ("", *_compared_set_lines(each))


def _compared_set_lines(compared: SetComparison) -> Iterator[str]:
    yield (
        f"{compared.name or 'Validation'}: {len(compared.pairs)} prompts, of which B is better on "
        f"{compared.count(1)} and worse on {compared.count(-1)}"
    )
    yield f"  {'':10}{'A':>8}{'B':>8}{'B - A':>9}   95% interval"
    sizes = {len(answers.verdicts) for pair in compared.pairs for answers in pair}
    for name, metric in compared.metrics.items():
        form, (mean, low, high) = ".3f" if name == "reward" else ".1%", metric.change
        verdict = "B is better" if low > 0 else "B is worse" if high < 0 else "could be chance"
        yield (
            f"  {_label(name, sizes):10}{metric.first:8{form}}{metric.second:8{form}}"
            f"{mean:+9{form}}   {low:+{form}} to {high:+{form}}, {verdict}"
        )
    changed = changed_prompts(compared.pairs)
    gains, losses = min(compared.count(1), SHOWN_PROMPTS), min(compared.count(-1), SHOWN_PROMPTS)
    for title, pairs in (("gains", changed[::-1][:gains]), ("losses", changed[:losses])):
        if pairs:
            yield from (f"  The largest {title}:", *map(_prompt_line, pairs))


def _prompt_line(pair: Pair) -> str:
    (first, second), text = pair, str(pair[0].prompt)
    text = text if len(text) <= PROMPT_CHARACTERS else f"{text[:PROMPT_CHARACTERS]}..."
    return f"    row {first.row}: {first.accuracy:.0%} -> {second.accuracy:.0%}  {text!r}"


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    """Returns all of a comparison, with a record for every prompt."""
    return {
        "a": comparison.first.model,
        "b": comparison.second.model,
        "sets": [
            {
                "name": each.name,
                "better": each.count(1),
                "worse": each.count(-1),
                "metrics": {
                    name: with_nulls(
                        {"a": metric.first, "b": metric.second, "difference": metric.change.mean}
                        | {"low": metric.change.low, "high": metric.change.high}
                    )
                    for name, metric in each.metrics.items()
                },
                "prompts": [
                    {"row": a.row, "prompt": a.prompt, "answer": a.answer}
                    | with_nulls({"a": a.accuracy, "b": b.accuracy})
                    for a, b in each.pairs
                ],
            }
            for each in comparison.sets
        ],
    }
