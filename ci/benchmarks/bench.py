"""Galley's benchmarks on this machine's CPU. docs/speed.md has the methods."""

import argparse
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

from beside_trl import GENERATION_MODES, compare_with_trl
from driver_work import time_the_driver
from galley.data.sources import open_rows
from galley.errors import InputError
from large_report import time_large_report
from lora import compare_lora
from overheads import compare_backends, time_start_up
from processes import ENVIRONMENT, Failed, measure
from sharing import compare_sharing
from simulation import simulate
from slow_tools import time_slow_tools
from staleness import compare_corrections, compare_quickstarts, time_overlap, time_slow_episodes
from weight_traffic import count_traffic, measure_export
from workloads import MODEL, WORKLOADS

ALL_WORKLOADS = (
    *WORKLOADS,
    "sampler",
    "scaling",
    "driver",
    "backends",
    "start-up",
    "sharing",
    "slow-tools",
    "slow-episodes",
    "overlap",
    "simulation",
    "stale-quickstart",
    "corrections",
    "lora",
    "traffic",
    "export",
    "report",
    "counts",
)
SCALE = 10


def compare_samplers(gsm8k: Any, steps: int) -> None:
    run = partial(measure, "sampler", "short", MODEL, WORKLOADS["short"].questions(gsm8k, steps))
    theirs = min(run(mode).seconds for mode in GENERATION_MODES)
    print(f"  Galley's sampler is {theirs / run('galley').seconds:.2f}x as fast as the faster one.")


def compare_sizes(gsm8k: Any, steps: int) -> None:
    """The large run has two steps, since a first one holds less memory than those after it."""
    short = WORKLOADS["short"]
    small = measure("galley", "short", MODEL, short.questions(gsm8k, steps))
    size = f"rollout.prompts_per_step={SCALE * short.prompts}"
    large = measure(
        "galley", "short", MODEL, short.questions(gsm8k, 2 * SCALE), size, "run.steps=2"
    )
    print(
        f"  {SCALE} times the samples take {large.seconds / small.seconds:.2f}x the time and "
        f"{large.peak_gib / small.peak_gib:.2f}x the memory."
    )


def count_on_stand_ins() -> None:
    folder = Path(__file__).resolve().parent
    for vendor in ("cuda", "ascend"):
        stand_in = [sys.executable, folder.parent / "stand_in/launch.py", vendor]
        command = [*stand_in, sys.executable, folder / "counts.py"]
        run = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        if run.returncode:
            raise Failed(run.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k:main", help="GSM8K's training set")
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=ALL_WORKLOADS)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--trl-microbatches", nargs="+", type=int, help="sizes to try")
    parser.add_argument(
        "--trl-modes", nargs="+", choices=GENERATION_MODES, default=GENERATION_MODES
    )
    options = parser.parse_args()
    if (steps := options.steps) < 1:
        parser.error("--steps must be at least 1.")
    os.environ.update(ENVIRONMENT)
    gsm8k = cache(partial(open_rows, options.data, validation=False))
    others = {
        "sampler": lambda: compare_samplers(gsm8k(), steps),
        "scaling": lambda: compare_sizes(gsm8k(), steps),
        "driver": partial(time_the_driver, steps),
        "backends": partial(compare_backends, steps),
        "start-up": time_start_up,
        "sharing": partial(compare_sharing, steps),
        "slow-tools": partial(time_slow_tools, steps),
        "slow-episodes": time_slow_episodes,
        "overlap": time_overlap,
        "simulation": simulate,
        "stale-quickstart": compare_quickstarts,
        "corrections": compare_corrections,
        "lora": compare_lora,
        "traffic": count_traffic,
        "export": measure_export,
        "report": time_large_report,
        "counts": count_on_stand_ins,
    }
    try:
        for name in options.workloads:
            print(name, flush=True)
            if name in others:
                others[name]()
            else:
                data = None if WORKLOADS[name].has_tools else gsm8k()
                compare_with_trl(name, data, steps, options.trl_microbatches, options.trl_modes)
    except InputError as error:
        parser.error(str(error))
    except Failed as error:
        sys.exit(f"A benchmark's process failed:\n{error}")


if __name__ == "__main__":
    main()
