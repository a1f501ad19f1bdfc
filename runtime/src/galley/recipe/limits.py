"""Refuses sizes that no host could hold, before a run begins to fill its memory with them."""

from galley.errors import InputError
from galley.recipe.schema import Recipe

# The driver holds all of a step's samples. Large runs have tens of thousands.
MAX_SAMPLES_PER_STEP = 2**21
MAX_DEVICES = 2**20
MAX_WORKERS = 2**12


def check_limits(recipe: Recipe) -> None:
    batch, samples = "algorithm.rows_per_step", recipe.rows_per_step
    if recipe.algorithm.needs.rollouts:
        batch = "rollout.prompts_per_step x rollout.samples_per_prompt"
        samples *= recipe.samples_per_row
    for keys, size, limit in (
        (batch, samples, MAX_SAMPLES_PER_STEP),
        ("cluster.nodes x cluster.devices_per_node", recipe.cluster.devices, MAX_DEVICES),
        ("reward.workers", recipe.reward.workers or 0, MAX_WORKERS),
        ("agent.workers", recipe.agent.workers or 0, MAX_WORKERS),
    ):
        if size > limit:
            raise InputError(f"{keys} is {size:,}, and the limit is {limit:,}. Lower it.")
