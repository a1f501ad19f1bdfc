"""An update of a trimmed hybrid model, with and without prefix sharing."""

import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from galley.algorithms.losses import LikelihoodLoss
from galley.cluster.group import WorkerGroup
from galley.cluster.in_process import InProcessPool
from galley.model.source import SourceModel
from galley.model.trim import trim_model
from galley.ops.verify.reference import make_samples
from galley.platform import detect_platform
from galley.recipe import schema
from galley.recipe.model import Trim
from galley.trainer.spec import TrainerSpec
from galley.trainer.trainer import Trainer

MODEL, PARAMETERS = "Qwen/Qwen3.8-27B", 40_000_000
PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS = 2, 512, 8, 32
MICROBATCH_TOKENS = (1100, 2200)


def update_seconds(source: SourceModel, settings: schema.Trainer, steps: int) -> float:
    samples = make_samples([PROMPT_TOKENS] * PROMPTS, [NEW_TOKENS] * SAMPLES)
    loss = LikelihoodLoss([None] * len(samples), sum(sample.scored_tokens for sample in samples))
    times = []
    with closing(WorkerGroup(InProcessPool(detect_platform()))) as workers:
        trainer = Trainer(workers, "policy", TrainerSpec(source, settings, schema.Optimizer()))
        for _ in range(1 + steps):
            started = time.perf_counter()
            trainer.accumulate(samples, loss)
            trainer.step(1e-6)
            times.append(time.perf_counter() - started)
    return median(times[1:])


def compare_sharing(steps: int) -> None:
    """Rows are of equal length, so `packing: false` adds no padding, only the repeated prompts."""
    with tempfile.TemporaryDirectory() as scratch:
        trim_model(MODEL, Trim(params=PARAMETERS), Path(scratch, "model"))
        source = SourceModel.open(f"{scratch}/model")
        shared, repeated = (
            min(
                update_seconds(
                    source, schema.Trainer(packing=packing, tokens_per_microbatch=n), steps
                )
                for n in MICROBATCH_TOKENS
            )
            for packing in (True, False)
        )
    print(
        f"  An update takes {shared:.2f} s with prefix sharing and {repeated:.2f} s "
        f"without: {repeated / shared:.2f}x as fast.",
        flush=True,
    )
