"""Compares whole asynchronous runs with synchronous ones, for their speed and what they learn."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, stdev

import slow_episodes
from galley.journal import read_journal
from processes import Failed

Steps = list[dict[str, float]]

SPLIT = ("rollout.placement=split", "cluster.devices_per_node=2")
SMALL = ("qwen3/tiny", "reward.function=hashed", "data.validation=null", "checkpoint.every=null")
CORRECTIONS = ("none", "tis", "icepop", "cispo", "dppo", "bypass")


def train(*arguments: str) -> Steps:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "galley", "train", *arguments, f"run.dir={scratch}/run"]
        if (ended := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise Failed(ended.stderr)
        return [step for step in read_journal(Path(scratch, "run/metrics.jsonl")) if step["step"]]


def _mean(steps: Steps, metric: str) -> float:
    return fmean(step[metric] for step in steps)


def time_slow_episodes() -> None:
    """Every step counts, so the asynchronous run pays for filling and draining its buffer."""
    file = slow_episodes.__file__
    batch = "rollout={prompts_per_step: 4, samples_per_prompt: 4, max_new_tokens: 16}"
    reward = f"reward.function={file}:slow_reward", "reward.workers=4"
    environment = (f"agent.environment={file}:SlowEnvironment",)
    for name, keys in {
        "reward, colocated": reward,
        "reward, split": (*reward, *SPLIT),
        "environment, colocated": environment,
        "environment, split": (*environment, *SPLIT),
    }.items():
        waiting = _mean(train(*SMALL, batch, *keys, "run.steps=15"), "time/step")
        steps = train(*SMALL, batch, *keys, "run.steps=60", "rollout.max_staleness=4")
        print(
            f"  {name}: {waiting:.2f} s a step, and {_mean(steps, 'time/step'):.2f} s at "
            f"staleness 4, which is {waiting / _mean(steps, 'time/step'):.2f}x the rate. The mean "
            f"staleness was {_mean(steps, 'train/staleness'):.1f}.",
            flush=True,
        )


def time_overlap() -> None:
    """Sampler and trainer have a core each. The first step and the last have nothing to overlap."""
    engine = "vllm" if find_spec("vllm") else "builtin"
    batch = "rollout={prompts_per_step: 2, samples_per_prompt: 4, max_new_tokens: 128}"
    keys = (*SMALL, *SPLIT, "model.trim.params=20M", batch, f"rollout.engine={engine}")
    alone = train(*keys, "run.steps=7")[1:]
    sampling = _mean(alone, "time/trainer_idle")
    training = _mean(alone, "time/step") - _mean(alone, "time/rollout")
    print(f"  {engine}, in turn: sampling takes {sampling:.2f} s, and training {training:.2f} s.")
    for bound in (1, 2):
        steps = train(*keys, "run.steps=24", f"rollout.max_staleness={bound}")[1:-bound]
        seconds = _mean(steps, "time/step")
        print(
            f"  At staleness {bound}, a step takes {seconds:.2f} s, which is "
            f"{seconds / max(sampling, training):.2f}x the longer of the two. Its weight sync "
            f"takes {_mean(steps, 'time/sync'):.2f} s.",
            flush=True,
        )


def compare_learning(recipe: Sequence[str], variants: Sequence[Sequence[str]], seeds: int) -> None:
    for keys in variants:
        runs = [train(*recipe, *keys, f"run.seed={seed}") for seed in range(seeds)]
        finals = [100 * steps[-1]["val/accuracy"] for steps in runs]
        validated = [step for steps in runs for step in steps if "val/accuracy" in step]
        print(
            f"  {' '.join(keys)}: held-out accuracy {fmean(finals):.1f}% (sd {stdev(finals):.1f}; "
            f"{', '.join(f'{each:.0f}' for each in finals)}), "
            f"{_mean(validated, 'val/accuracy'):.1%} over all validations, at a mean staleness of "
            f"{fmean(_mean(steps, 'train/staleness') for steps in runs):.1f}",
            flush=True,
        )


def compare_quickstarts() -> None:
    variants = [[f"rollout.max_staleness={bound}"] for bound in (0, 2)]
    compare_learning(["smollm2/quickstart"], variants, seeds=3)


def compare_corrections() -> None:
    """Compares them at a raised learning rate, since at its own the recipe needs no correction."""
    hard = ("qwen3/tiny", *SPLIT, "optimizer.lr=4e-3", "run.steps=90", "validation.every=15")
    stale = [["rollout.max_staleness=16", f"algorithm.correction={name}"] for name in CORRECTIONS]
    compare_learning(hard, [["rollout.max_staleness=0"], *stale], seeds=3)
