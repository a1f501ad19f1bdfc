"""One GRPO step of Galley beside TRL at its best settings."""

import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from floor import peak_flops, step_flops
from galley.model.trim import trim_model
from galley.recipe.model import Trim
from processes import Failed, measure
from shop_model import tuned_model
from workloads import MODEL, SAME_BLAS, TRIMMED_PARAMETERS, WORKLOADS

GENERATION_MODES = ("generate", "generate_batch")


def compare_with_trl(
    name: str, gsm8k: Any, steps: int, sizes: Sequence[int] | None, modes: Sequence[str]
) -> None:
    workload, model = WORKLOADS[name], MODEL
    with tempfile.TemporaryDirectory() as scratch:
        if workload.trimmed:
            model = f"{scratch}/model"
            trim_model(workload.trimmed, Trim(params=TRIMMED_PARAMETERS), Path(model))
        elif workload.has_tools:
            model = tuned_model(workload)
        choices = [sizes or workload.trl_microbatches, modes, workload.trl_experts]
        best = _fastest_settings(name, model, workload.questions(gsm8k, 1), choices)
        questions = workload.questions(gsm8k, steps)
        theirs = measure("trl", name, model, questions, *best)
        ours = measure("galley", name, model, questions, SAME_BLAS)
        by_default = measure("galley", name, model, questions)
        flops = peak_flops()
        floor = step_flops(workload, model, questions, ours.sampled, theirs.inserted) / flops
    print(
        f"  On the same BLAS, Galley is {theirs.seconds / ours.seconds:.2f}x as fast as TRL, on "
        f"{ours.sampled / theirs.sampled:.0%} of its sampled tokens and in "
        f"{ours.peak_gib / theirs.peak_gib:.0%} of its memory. At {flops / 1e9:.0f} GFLOP/s the "
        f"matmul floor is {floor:.1f} s, or {floor / ours.seconds:.0%} of Galley's step.\n"
        f"  With its own choice of BLAS, it is {theirs.seconds / by_default.seconds:.2f}x as fast, "
        f"in {by_default.peak_gib / theirs.peak_gib:.0%} of TRL's memory."
    )


def _fastest_settings(
    name: str, model: str, questions: list[str], choices: list[Sequence[Any]]
) -> tuple[Any, ...]:
    """One setting at a time, on one step each."""

    @cache
    def seconds(settings: tuple[Any, ...]) -> float:
        try:
            return measure("trl", name, model, questions, *settings).seconds
        except Failed as error:
            print("    trl", *settings, "fails:", str(error).strip().splitlines()[-1][:200])
            return float("inf")

    best = tuple(options[0] for options in choices)
    for place, options in enumerate(choices):
        if len(options) > 1:
            best = min(((*best[:place], o, *best[place + 1 :]) for o in options), key=seconds)
    return best
