"""What both trainers are asked to do, and how each reports back."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shop

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRIMMED_PARAMETERS = 135_000_000
LEARNING_RATE = 1e-6
INSTRUCTION = "\nThink step by step, then give the final answer as a number."
FIRST_EXAMPLE_ROW = 115  # three examples from here bring a prompt to about 770 tokens
# Left alone, transformers' paged cache takes most of the host's memory.
PAGED_CACHE = {"num_blocks": 96, "max_batch_tokens": 1024}
SAME_BLAS = "without oneDNN"
"""With this setting Galley's products go to torch's default library, as all of TRL's do."""
TURNS = 4
MAX_PROMPT_TOKENS = 2048
EPISODE_TOKENS = 512  # all that follows an agent's prompt; its episodes need about 320


@dataclass(frozen=True, kw_only=True)
class Workload:
    prompts: int
    samples: int = 8
    new_tokens: int
    temperature: float = 1.0
    worked_examples: int = 0
    system_prompt: str | None = None
    has_tools: bool = False
    """The model works at the shop's support desk, and `new_tokens` limits one turn."""
    trimmed: str | None = None
    """This architecture with random weights and SmolLM2's size, in its place."""
    galley_microbatch_tokens: int
    trl_microbatches: tuple[int, ...]
    trl_experts: tuple[str | None, ...] = (None,)

    def questions(self, gsm8k: Any, steps: int) -> list[str]:
        """Questions in file order, each behind the same worked examples."""
        if self.has_tools:
            return [shop.question(number) for number in range(self.prompts * steps)]
        examples = [gsm8k[FIRST_EXAMPLE_ROW + i] for i in range(self.worked_examples)]
        preamble = "".join(
            f"Question: {e['question']}\nAnswer: {e['answer']}\n\n" for e in examples
        )
        return [preamble + gsm8k[i]["question"] + INSTRUCTION for i in range(self.prompts * steps)]

    def chats(self, questions: list[str]) -> list[list[dict[str, Any]]]:
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        return [[*system, {"role": "user", "content": question}] for question in questions]


WORKLOADS = {
    "short": Workload(
        prompts=4, new_tokens=64, galley_microbatch_tokens=704, trl_microbatches=(4, 2, 8)
    ),
    "long": Workload(
        prompts=2,
        new_tokens=32,
        worked_examples=3,
        galley_microbatch_tokens=2048,
        trl_microbatches=(2, 1, 4),
    ),
    "uneven": Workload(
        prompts=2, new_tokens=256, galley_microbatch_tokens=1088, trl_microbatches=(2, 1, 4)
    ),
    "qwen3_moe": Workload(
        prompts=2,
        new_tokens=128,
        trimmed="Qwen/Qwen3-30B-A3B",
        galley_microbatch_tokens=1536,
        trl_microbatches=(4, 2, 8),
        trl_experts=("grouped_mm", "eager"),
    ),
    "qwen3_8": Workload(
        prompts=2,
        new_tokens=128,
        trimmed="Qwen/Qwen3.8-27B",
        galley_microbatch_tokens=1536,
        trl_microbatches=(2, 1, 4),
    ),
    "agent": Workload(
        prompts=1,
        new_tokens=64,
        temperature=0.7,
        system_prompt=f"{shop.HANDBOOK}\n{shop.SYSTEM_PROMPT}",
        has_tools=True,
        galley_microbatch_tokens=5120,
        trl_microbatches=(2, 1, 4),
    ),
    "agent-short": Workload(
        prompts=2,
        samples=4,
        system_prompt=shop.SYSTEM_PROMPT,
        new_tokens=64,
        temperature=0.7,
        has_tools=True,
        galley_microbatch_tokens=4096,
        trl_microbatches=(2, 1, 4),
    ),
}


def write_result(path: Path, step_seconds: list[float], sampled: float, **counts: float) -> None:
    # Not getrusage, whose peak may be the parent's.
    peak_kib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    result = {"step_seconds": step_seconds, "peak_gib": peak_kib / 2**20, "sampled": sampled}
    path.write_text(json.dumps(result | counts))
