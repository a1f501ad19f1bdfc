"""Explains running out of memory or disk in plain words."""

import re

from galley.errors import RunError

OUT_OF_MEMORY = re.compile(
    r"(?i)out of memory|OutOfMemoryError|\bMemoryError|can't allocate memory|"
    r"no available memory for the cache|less than desired \w+ memory"
)
OUT_OF_DISK = re.compile("No space left on device|Disk quota exceeded")
FAILED_WRITE = re.compile("Error while serializing: I/O error: (.+)")
FOR_THE_BUILTIN_SAMPLER = "lower rollout.cache_gib, or sample with rollout.engine=vllm"
FOR_VLLM = "change rollout.memory_fraction, raise rollout.tp, or set rollout.eager=true"
FOR_A_PASS = (
    "lower trainer.tokens_per_microbatch, set trainer.recompute=true, raise trainer.cp, on fsdp "
    "set trainer.keep_unsharded=false, or with the built-in sampler set "
    "rollout.keep_resident=false"
)
FOR_THE_STATE = (
    "set trainer.offload_optimizer or trainer.offload_params, raise trainer.tp or trainer.pp, or "
    "add devices"
)


def exhaustion(phase: str, who: str, error_text: str) -> RunError | None:
    """Returns a RunError with advice if memory ran out or a write failed, and None otherwise."""
    if match := OUT_OF_DISK.search(error_text):
        return RunError(
            f"The disk filled up during {phase} ({match[0]}). Saved checkpoints are whole. Make "
            "room, or lower checkpoint.keep, and run the same command again."
        )
    if match := FAILED_WRITE.search(error_text):
        return RunError(
            f"Tensors could not be written during {phase}: {match[1]}. Saved checkpoints are "
            "whole. Mend the run folder's filesystem, and run the same command again."
        )
    if not OUT_OF_MEMORY.search(error_text):
        return None
    if "vLLM" in who:
        advice = FOR_VLLM
    elif "sampler" in phase or "replica" in phase:
        advice = FOR_THE_BUILTIN_SAMPLER
    else:
        advice = FOR_A_PASS if phase.endswith(".compute") else FOR_THE_STATE
    cause = [line for line in error_text.splitlines() if OUT_OF_MEMORY.search(line)][-1]
    return RunError(
        f"Out of memory on {who} during {phase}. To help it, {advice}. 'galley plan' estimates "
        f"each phase.\n{cause.strip():.400}"
    )
