"""Learning-rate schedules."""

import math

from galley.recipe.schema import Optimizer


def learning_rate(optimizer: Optimizer, step: int, steps: int) -> float:
    """The rate of step 1 to `steps`. A falling one reaches `min_lr` just after the last."""
    if step <= optimizer.warmup_steps:
        return optimizer.lr * step / optimizer.warmup_steps
    if optimizer.schedule == "constant":
        return optimizer.lr
    progress = (step - 1 - optimizer.warmup_steps) / (steps - optimizer.warmup_steps)
    left = (
        1 - progress if optimizer.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    )
    return optimizer.min_lr + (optimizer.lr - optimizer.min_lr) * left
