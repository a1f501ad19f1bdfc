"""Rewards that give a run one fault, or that look like a fault and are none."""

import time

from galley.rewards import hashed


def always_right(response, row):
    return 1.0


def noise(completions, trainer_state, **kwargs):
    """Ranks the answers anew in each step, so that there is a gradient and nothing to learn."""
    return [hashed(f"{trainer_state.global_step} {n}", {}) / 2 for n in range(len(completions))]


def brevity(response, row):
    return 0.9 / (1 + len(response))


def slow(completions, **kwargs):
    time.sleep(2 if len(completions) > 1 else 0)  # a validation has one answer to a prompt
    return [n / 10 for n in range(len(completions))]


def by_first_digit(response, row):
    """Makes some prompts too hard, some too easy, and leaves the rest to chance."""
    return [0.0, 1.0, hashed(response, row)][int(row["answer"]) % 3]
