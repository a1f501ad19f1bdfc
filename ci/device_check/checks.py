"""The checks that the parts run. Each raises if it fails, and else returns what it measured."""

from collections.abc import Iterable
from pathlib import Path

import galley
from galley.ops.doctor.finding import Finding
from galley.ops.doctor.kernels import examine_kernels
from galley.ops.doctor.links import examine_links
from galley.ops.verify.comparison import verify
from galley.ops.verify.reference import plain_model
from galley.platform import detect_platform

MIN_ACCURACY = 0.8
SHORT_RUN = [
    "reward.function=hashed",
    "algorithm.kl_coef=0.01",
    "optimizer.lr=1e-4",
    "rollout={prompts_per_step: 4, samples_per_prompt: 4, max_new_tokens: 12}",
    "trainer={recompute: true, offload_optimizer: true}",
    "validation.rows=4",
]


class Failed(Exception):
    """A check ran to its end, and its result is wrong."""


def kernels(scratch: Path) -> str:
    return _judged(examine_kernels(detect_platform()))


def links(scratch: Path) -> str:
    return _judged(examine_links(detect_platform()))


def _judged(findings: Iterable[Finding]) -> str:
    verdicts: dict[str, list[Finding]] = {"ok": [], "note": [], "FAILED": []}
    for finding in findings:
        print(finding, flush=True)
        verdicts[finding.verdict].append(finding)
    if verdicts["FAILED"]:
        raise Failed("; ".join(f"{f.subject}: {f.details}" for f in verdicts["FAILED"]))
    left_out = "; ".join(finding.subject for finding in verdicts["note"])
    return f"{len(verdicts['ok'])} checks" + (f". Not available: {left_out}" if left_out else "")


def gradient(scratch: Path, family: str, *keys: str) -> str:
    verdict = verify(galley.load_recipe(f"{family}/tiny", keys))
    if not verdict.passed:
        raise Failed(verdict.checks)
    (check,) = (check for check in verdict.checks if check.name == "gradients")
    return f"error {check.error:.1e}, limit {check.limit:.1e}"


def train_and_resume(scratch: Path, family: str, *keys: str) -> str:
    """Trains two steps, then a third from their checkpoint, and loads the export."""
    runs = [
        galley.train(galley.load_recipe(f"{family}/tiny", [*SHORT_RUN, *keys, f"run={run}"]))
        for run in (f"{{dir: {scratch}/run, steps: {steps}}}" for steps in (2, 3))
    ]
    before, steps = (run.metrics[1:] for run in runs)
    if steps[:2] != before or len(steps) != 3:  # the steps' times would differ had they run again
        raise Failed("the run did not go on from its checkpoint")
    if not all(step["train/grad_norm"] > 0 for step in steps):
        raise Failed("a step had no gradient")
    mismatch = max(step["train/token_mult_prob_error"] for step in steps)
    if any(step["train/mismatch_alarm"] for step in steps):
        raise Failed(f"sampler and trainer disagree: token_mult_prob_error is {mismatch:.4f}")
    plain_model(runs[-1].model_dir)
    return f"token_mult_prob_error {mismatch:.4f}"


def learning(scratch: Path, family: str) -> str:
    metrics = galley.train(galley.load_recipe(f"{family}/tiny", [f"run.dir={scratch}/run"])).metrics
    first, last = metrics[0]["val/accuracy"], metrics[-1]["val/accuracy"]
    if last < MIN_ACCURACY:
        raise Failed(f"held-out accuracy ends at {last:.0%}")
    return f"held-out accuracy {first:.0%} to {last:.0%}"
