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
from workloads import TURNS, WORKLOADS, Workload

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
    turns: float = 1.0
    """The mean of the episodes."""
    tool_errors: float = 0.0
    inserted: float = 0.0
    """Tokens a step of tools' results and the template around them, if the trainer counts them."""

    @property
    def seconds(self) -> float:
        return median(self.step_seconds)


class Failed(Exception):
    """With the process's error output."""


def write_prompts(folder: Path, workload: Workload, questions: list[str]) -> None:
    rows = (json.dumps({"prompt": chat}) + "\n" for chat in workload.chats(questions))
    (folder / "prompts.jsonl").write_text("".join(rows))


def measure(
    script: str, workload: str, model: str, questions: list[str], *settings: object
) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        write_prompts(Path(scratch), WORKLOADS[workload], questions)
        path = Path(__file__).with_name(f"run_{script}.py")
        command = [sys.executable, path, workload, model, scratch, *map(str, settings)]
        run = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
        if run.returncode:
            raise Failed(run.stderr or f"exit status {run.returncode}")
        result = Result(**json.loads(Path(scratch, "result.json").read_text()))
    times = ", ".join(f"{seconds:.1f}" for seconds in result.step_seconds)
    figures = f"{times} s, {result.peak_gib:.2f} GiB, {result.sampled:.0f} sampled tokens"
    if has_tools := WORKLOADS[workload].has_tools:
        figures += f", {result.turns:.2f} turns an episode, {result.tool_errors:.0f} failed calls"
    print(" ".join(map(str, ["   ", script, *filter(None, settings)])) + f": {figures}", flush=True)
    if has_tools and result.turns != TURNS:
        print(f"    Not every episode had {TURNS} turns, so compare with care.")
    return result
