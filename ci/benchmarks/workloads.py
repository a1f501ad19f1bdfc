"""What both trainers are asked to do, and how each reports back."""

import json
import resource
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6
INSTRUCTION = "\nThink step by step, then give the final answer as a number."
FIRST_EXAMPLE_ROW = 115  # three examples from here bring a prompt to about 770 tokens


@dataclass(frozen=True)
class Workload:
    prompts: int
    samples: int
    new_tokens: int
    worked_examples: int
    galley_microbatch_tokens: int
    trl_microbatches: tuple[int, ...]

    def questions(self, gsm8k: Any, steps: int) -> list[str]:
        """Questions in file order, each behind the same worked examples."""
        examples = [gsm8k[FIRST_EXAMPLE_ROW + i] for i in range(self.worked_examples)]
        preamble = "".join(
            f"Question: {e['question']}\nAnswer: {e['answer']}\n\n" for e in examples
        )
        return [preamble + gsm8k[i]["question"] + INSTRUCTION for i in range(self.prompts * steps)]


WORKLOADS = {
    "short": Workload(
        4,
        8,
        new_tokens=64,
        worked_examples=0,
        galley_microbatch_tokens=704,
        trl_microbatches=(4, 2, 8),
    ),
    "long": Workload(
        2,
        8,
        new_tokens=32,
        worked_examples=3,
        galley_microbatch_tokens=1088,
        trl_microbatches=(2, 1, 4),
    ),
}


def write_result(path: Path, step_seconds: list[float], **extra: float) -> None:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    path.write_text(json.dumps({"step_seconds": step_seconds, "peak_gib": peak / 2**30, **extra}))
