"""What surrounds a step: start-up, the backends' machinery and weight syncs."""

import io
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from statistics import median

import galley
from workloads import MODEL

BACKENDS = {
    "plain": [],
    # The only way to FSDP2 on one rank. On a CPU, offloading moves nothing.
    "FSDP2": ["trainer.offload_params=true"],
    "Megatron": ["trainer.backend=megatron"],
}


def time_start_up() -> None:
    for command in (["--help"], ["recipes", "list"]):
        times = []
        for _ in range(9):
            started = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "galley", *command], check=True, capture_output=True
            )
            times.append(time.perf_counter() - started)
        print(f"  galley {' '.join(command)}: {median(times):.2f} s")


def compare_backends(steps: int) -> None:
    """Each on one rank, with all the cores."""
    for name, layout in BACKENDS.items():
        with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
            keys = [
                f"model.path={MODEL}",
                "data.validation=null",
                "reward.function=hashed",
                "rollout={prompts_per_step: 4, samples_per_prompt: 8, max_new_tokens: 24}",
                "trainer.tokens_per_microbatch=512",
                "optimizer.lr=1e-6",
                "checkpoint.every=null",
                f"run={{steps: {steps + 1}, dir: {scratch}/run}}",
            ]
            _, *rows = galley.train(galley.load_recipe("smollm2/quickstart", keys + layout)).metrics
        step, rollout, sync = (
            median(row[f"time/{part}"] for row in rows) for part in ("step", "rollout", "sync")
        )
        print(f"  {name}: a step {step:.1f} s; its rollout {rollout:.1f} s; its sync {sync:.2f} s")
