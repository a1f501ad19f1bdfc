"""Puts metrics into words, for the lines of a step, of a validation and of the summary."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

Metrics = Mapping[str, float]

# Under val/reward/ are the parts of a reward, which may have any name.
NAMED_SET = re.compile(r"val/(?!reward/)([^/]+)/(?:accuracy|reward|loss)")


def step_line(step: int, steps: int, metrics: Metrics, seconds_left: float) -> str:
    parts = [f"step {step}/{steps}"]
    if "train/reward" in metrics:
        parts.append(f"reward {metrics['train/reward']:.3f}")
    if "train/teacher_kl" in metrics:
        parts.append(f"teacher KL {metrics['train/teacher_kl']:.3f}")
    elif "train/loss" in metrics and "train/reward" not in metrics:
        parts.append(f"loss {metrics['train/loss']:.3f}")
    if "train/response_tokens" in metrics:
        parts.append(f"length {metrics['train/response_tokens']:.0f}")
    if "train/truncated" in metrics:
        parts.append(f"cut off {metrics['train/truncated']:.0%}")
    seconds = metrics["time/step"]
    parts += [f"{seconds:.{int(seconds < 100)}f} s/step", f"{_duration(seconds_left)} left"]
    return "  ".join(parts)


def validation_lines(metrics: Metrics) -> Iterator[str]:
    """Yields a line for the whole validation, and one for each named set."""
    for label, prefix in _validation_sets(metrics).items():
        figures = _validation_figures(metrics, prefix)
        if names := _worth_showing(figures, metrics, prefix):
            yield f"{label} " + "  ".join(f"{name} {figures[name]}" for name in names)


def result_lines(history: Sequence[Metrics]) -> Iterator[str]:
    """Yields each main figure of a run, as it was first and last."""
    validations = [step for step in history if "time/validation" in step]
    sets = _validation_sets(validations[-1]) if validations else {}
    for label, prefix in sets.items():
        by_step = [(step["step"], _validation_figures(step, prefix)) for step in validations]
        for name in _worth_showing(by_step[-1][1], validations[-1], prefix):
            values = [(step, figures[name]) for step, figures in by_step if name in figures]
            yield _change(f"{'Held-out' if prefix == 'val/' else label} {name}", values)
    for metric, label in (
        ("train/reward", "Training reward"),
        ("train/teacher_kl", "KL to the teacher"),
    ):
        if values := [(step["step"], f"{step[metric]:.3f}") for step in history if metric in step]:
            yield _change(label, values)
    norms = [step["train/grad_norm"] for step in history if "train/grad_norm" in step]
    if norms and not any(norms):
        yield "No step had a gradient, so the model has learnt nothing."


def _change(label: str, values: Sequence[tuple[float, str]]) -> str:
    ends = dict((values[0], values[-1]))
    return f"{label}: " + " -> ".join(f"{text} (step {step})" for step, text in ends.items())


def _validation_sets(metrics: Metrics) -> dict[str, str]:
    """Returns each set's label, and the prefix of its metrics. A lone set is the whole."""
    matches = filter(None, map(NAMED_SET.fullmatch, metrics))
    named = {match[1]: f"val/{match[1]}/" for match in matches}
    return named if len(named) == 1 else {"held-out": "val/"} | named


def _validation_figures(metrics: Metrics, prefix: str) -> dict[str, str]:
    """Returns a set's accuracy, its pass@K of the largest K, its reward and its loss, as text."""
    own = {
        name.removeprefix(prefix): value
        for name, value in metrics.items()
        if name.startswith(prefix) and math.isfinite(value)
    }
    passes = sorted((name for name in own if re.fullmatch(r"pass@\d+", name)), key=_k)
    figures = {}
    for name in ("accuracy", *passes[-1:]):
        if name in own:
            figures[name] = f"{own[name]:.1%}"
        if {name, f"{name}_low", f"{name}_high"} <= own.keys():
            low, high = own[f"{name}_low"], own[f"{name}_high"]
            figures[name] += f" [{100 * low:.1f}, {100 * high:.1f}]"
    figures |= {name: f"{own[name]:.3f}" for name in ("reward", "loss") if name in own}
    # The other figures leave these answers out, so alone they could hide a failing reward.
    return figures | ({"unscored": f"{own['left_out']:.1%}"} if own.get("left_out") else {})


def _worth_showing(names: Iterable[str], metrics: Metrics, prefix: str) -> list[str]:
    """Leaves out a reward that only repeats the accuracy, as one of 0 or 1 does."""
    reward, accuracy = (metrics.get(prefix + name, math.nan) for name in ("reward", "accuracy"))
    return [name for name in names if name != "reward" or not math.isclose(reward, accuracy)]


def _k(name: str) -> int:
    return int(name.removeprefix("pass@"))


def _duration(seconds: float) -> str:
    """Returns a time in its two largest units, such as 1h05m."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"
