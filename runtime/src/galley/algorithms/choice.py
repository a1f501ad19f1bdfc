"""From `algorithm.name` to its loop."""

from collections.abc import Callable
from typing import Any

from galley.algorithms.base import Algorithm, Job
from galley.algorithms.dpo import Dpo
from galley.algorithms.grpo import Grpo
from galley.algorithms.ppo import Ppo
from galley.algorithms.sft import Sft

LOOPS: dict[str, Callable[[Job, Any], Algorithm]] = {
    "grpo": Grpo,
    "ppo": Ppo,
    "dpo": Dpo,
    "sft": Sft,
}


def start_algorithm(job: Job) -> Algorithm:
    return LOOPS[job.recipe.algorithm.name](job, job.recipe.algorithm)
