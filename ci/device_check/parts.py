"""The parts of the device check. Run as a script, this runs the one that it is given."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

FAMILIES = ("qwen3", "qwen3_moe", "qwen3_8")
MEGATRON = "trainer.backend=megatron"
# vLLM's kernels take no heads as narrow as those of the tiny models.
VLLM = ("model.trim={layers: 4, params: 300M}", "rollout={engine: vllm, eager: true}")


@dataclass(frozen=True)
class Part:
    check: str
    arguments: tuple[str, ...] = ()
    needs: str | None = None
    """The part is skipped unless the package of this name is installed."""
    runs_alone: bool = False


PARTS = {
    "learning, qwen3": Part("checks:learning", ("qwen3",)),
    "kernels": Part("checks:kernels"),
    "links": Part("checks:links"),
    **{
        f"{subject}, {family}, {backend}": Part(check, (family, *keys), needs)
        for backend, keys, needs in (("fsdp", (), None), ("megatron", (MEGATRON,), "megatron-core"))
        for subject, check in (
            ("gradient", "checks:gradient"),
            ("train and resume", "checks:train_and_resume"),
        )
        for family in FAMILIES
    },
    # Only float32 shows a gradient that is a few percent off. Fewer kernels are fused in it.
    **{
        f"float32 gradient, {family}": Part("checks:gradient", (family, "trainer.dtype=float32"))
        for family in FAMILIES
    },
    "step time": Part("step_time:time_a_step", runs_alone=True),
    # vLLM sizes its cache by the memory that is free, which other parts would change.
    "train and resume, qwen3, vLLM": Part(
        "checks:train_and_resume", ("qwen3", *VLLM), "vllm", runs_alone=True
    ),
}


def describe_device() -> dict[str, str]:
    from galley.platform import detect_platform

    platform = detect_platform()
    return {"platform": platform.name, "device": platform.device_name()}


if __name__ == "__main__":
    name, scratch = sys.argv[1], Path(sys.argv[2])
    part = PARTS.get(name)
    try:
        result = resolve_name(part.check)(scratch, *part.arguments) if part else describe_device()
    except Exception as error:
        (scratch / "error.txt").write_text(f"{type(error).__name__}: {error}", errors="replace")
        raise
    (scratch / "result.json").write_text(json.dumps(result))
