"""Runs each contestant in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from galley.platform.cpu import MMAP_THRESHOLD_BYTES, TRIM_THRESHOLD_BYTES
from workloads import chats

ENVIRONMENT = {
    "GALLEY_PLATFORM": "cpu",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Galley sets these for itself, so its peers get them too.
    "MALLOC_MMAP_THRESHOLD_": str(MMAP_THRESHOLD_BYTES),
    "MALLOC_TRIM_THRESHOLD_": str(TRIM_THRESHOLD_BYTES),
}


@dataclass(frozen=True)
class Result:
    step_seconds: list[float]
    peak_gib: float
    sampled: float
    """Tokens a step."""

    @property
    def seconds(self) -> float:
        return median(self.step_seconds)


class Failed(Exception):
    """With the process's error output."""


def measure(
    script: str, workload: str, model: str, questions: list[str], *settings: object
) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        rows = (json.dumps({"prompt": chat}) + "\n" for chat in chats(questions))
        Path(scratch, "prompts.jsonl").write_text("".join(rows))
        path = Path(__file__).with_name(f"run_{script}.py")
        command = [sys.executable, path, workload, model, scratch, *map(str, settings)]
        run = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
        if run.returncode:
            raise Failed(run.stderr or f"exit status {run.returncode}")
        result = Result(**json.loads(Path(scratch, "result.json").read_text()))
    times = ", ".join(f"{seconds:.1f}" for seconds in result.step_seconds)
    figures = f"{times} s, {result.peak_gib:.2f} GiB, {result.sampled:.0f} sampled tokens"
    print(" ".join(map(str, ["   ", script, *filter(None, settings)])) + f": {figures}", flush=True)
    return result
