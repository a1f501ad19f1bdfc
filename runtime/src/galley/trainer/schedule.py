import math

from galley.recipe.schema import Optimizer


def learning_rate(optimizer: Optimizer, step: int, steps: int) -> float:
    """Returns the rate at `step`, counted from 1. Decay reaches `min_lr` just after the last."""
    if step <= optimizer.warmup_steps:
        return optimizer.lr * step / optimizer.warmup_steps
    if optimizer.schedule == "constant":
        return optimizer.lr
    progress = (step - 1 - optimizer.warmup_steps) / (steps - optimizer.warmup_steps)
    left = (
        1 - progress if optimizer.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    )
    return optimizer.min_lr + (optimizer.lr - optimizer.min_lr) * left
