"""One GRPO step of Galley beside TRL, on this machine's CPU. docs/speed.md has the method."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from floor import peak_flops, step_flops
from galley.data.sources import open_rows
from galley.errors import InputError
from galley.platform.cpu import MMAP_THRESHOLD_BYTES, TRIM_THRESHOLD_BYTES
from sharing import compare_sharing
from workloads import WORKLOADS

ALL_WORKLOADS = (*WORKLOADS, "sharing")
GENERATION_MODES = ("generate", "generate_batch")
ENVIRONMENT = {
    "GALLEY_PLATFORM": "cpu",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Galley sets these for itself, so TRL gets them too.
    "MALLOC_MMAP_THRESHOLD_": str(MMAP_THRESHOLD_BYTES),
    "MALLOC_TRIM_THRESHOLD_": str(TRIM_THRESHOLD_BYTES),
}


def measure(trainer: str, workload: str, questions: list[str], *settings: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        rows = (json.dumps({"prompt": [{"role": "user", "content": q}]}) + "\n" for q in questions)
        Path(scratch, "prompts.jsonl").write_text("".join(rows))
        script = Path(__file__).with_name(f"run_{trainer}.py")
        command = [sys.executable, script, workload, scratch, *map(str, settings)]
        run = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"{script.name} failed:\n{run.stderr}")
        result = json.loads(Path(scratch, "result.json").read_text())
    result |= {"seconds": median(result["step_seconds"]), "settings": settings}
    times = ", ".join(f"{seconds:.1f}" for seconds in result["step_seconds"])
    print(f"  {trainer}", *settings, f": {times} s, {result['peak_gib']:.2f} GiB", flush=True)
    return result


def fastest_trl(
    workload: str, questions: list[str], microbatches: list[int], modes: list[str]
) -> dict[str, Any]:
    """Generation does not depend on the micro-batch, so the two are searched in turn."""
    runs = [measure("trl", workload, questions, microbatches[0], mode) for mode in modes]
    _, mode = min(runs, key=lambda run: run["seconds"])["settings"]
    runs += [measure("trl", workload, questions, size, mode) for size in microbatches[1:]]
    return min(runs, key=lambda run: run["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k:main", help="GSM8K's training set")
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=ALL_WORKLOADS)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--trl-microbatches", nargs="+", type=int, help="sizes to try")
    parser.add_argument(
        "--trl-modes", nargs="+", choices=GENERATION_MODES, default=GENERATION_MODES
    )
    options = parser.parse_args()
    if "sharing" in options.workloads:
        compare_sharing(options.steps)
    if not (beside_trl := [name for name in options.workloads if name in WORKLOADS]):
        return
    try:
        gsm8k = open_rows(options.data, validation=False)
    except InputError as error:
        parser.error(str(error))

    flops = peak_flops()
    print(f"{os.cpu_count()} cores reach {flops / 1e9:.0f} GFLOP/s in float32")
    for name in beside_trl:
        print(name, flush=True)
        questions = WORKLOADS[name].questions(gsm8k, options.steps)
        ours = measure("galley", name, questions)
        sizes = options.trl_microbatches or list(WORKLOADS[name].trl_microbatches)
        theirs = fastest_trl(name, questions, sizes, options.trl_modes)
        floor = step_flops(questions, options.steps, ours["sampled"]) / flops
        print(
            f"  Galley is {theirs['seconds'] / ours['seconds']:.2f}x as fast as TRL at "
            "its best, in "
            f"{ours['peak_gib'] / theirs['peak_gib']:.0%} of its memory. The matmul floor, "
            f"{floor:.1f} s, is {floor / ours['seconds']:.0%} of Galley's step and "
            f"{floor / theirs['seconds']:.0%} of TRL's.",
            flush=True,
        )


if __name__ == "__main__":
    main()
