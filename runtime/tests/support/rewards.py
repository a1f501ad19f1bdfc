"""Rewards that recipes in tests name by file."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from galley.rewards import hashed


def constant(response, row):
    return 0.35


def varied_for_even_rows(response, row):
    return 0.35 if int(row["prompt"]) % 2 else hashed(response, row)


def not_a_number(response, row):
    return float("nan")


def text(response, row):
    return "good"


def raises(response, row):
    return row["no such field"]


def parts(response, row):
    return {"first": 0.25, "second": len(response)}


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0.0):
    right = solution_str == ground_truth and data_source == "sums" and extra_info == {"split": "a"}
    return {"score": 2 * right - 1 + bonus, "acc": right, "pred": solution_str}


def misbehaves(response, row):
    if response == "spin":
        Path(row.get("file", os.devnull)).write_text(str(os.getpid()))
        sum(iter(int, 1))  # in C, where no signal handler runs
    if response == "own loop":
        return asyncio.run(asyncio.sleep(0, 7))
    if response == "child":
        subprocess.run(["sh", "-c", f"echo $$ > {row['file']}; exec sleep 600"])
    if response == "crash":
        os._exit(3)
    if response == "exit":
        sys.exit(0)
    if response == "pid":
        return os.getpid()
    if response == "own process":
        process = multiprocessing.Process(target=lambda: os._exit(5))
        process.start()
        process.join()
        return process.exitcode
    return 1 / len(response)


def waits_for_the_others(response, row):
    """The answer "slow" ends only once the last of the others has been scored."""
    if response == "last":
        Path(row["file"]).touch()
    while response == "slow" and not Path(row["file"]).exists():
        time.sleep(0.01)
    return 1.0


async def blocks(response, row):
    if response == "blocks at once":
        time.sleep(0.6)
    await asyncio.sleep(0.05)
    if response == "blocks":
        time.sleep(600)
    if response == "blocks for a while":
        time.sleep(1.2)
    if response == "crash":
        os._exit(3)
    await asyncio.sleep(0.05)
    return 1.0


def pops(response, row):
    row["tests"].pop()
    return len(row["tests"])


async def pops_later(response, row):
    return pops(response, row)


def pops_in_a_group(completions, tests, **kwargs):
    return [pops("", {"tests": own}) for own in tests]


def prints(response, row):
    print("seen", response)
    return misbehaves(response, row)


def by_response(response, row):
    return row["rewards"][response]


def below_zero(response, row):
    return hashed(response, row) - 3


def plus_or_minus_one(data_source, solution_str, ground_truth, extra_info):
    return 1.0 if solution_str.rpartition("</think>")[2].strip() == str(ground_truth) else -1.0


def fails_on_some(response, row):
    if hashed(response, row) < 0.3:
        raise ConnectionError("the judge is busy")
    return hashed(response, row)


def skips_some(response, row):
    return None if hashed(response, row) < 0.3 else hashed(response, row)


def logs_its_arguments(completions, log_extra, log_metric, trainer_state, **kwargs):
    for name, values in {"completions": completions, **kwargs}.items():
        log_extra(name, values)
    log_metric("steps", trainer_state.global_step + trainer_state.max_steps / 10)
    return range(len(completions))


def lengths(prompts, completions, scale=1):
    return [scale * len(completion) for completion in completions]


async def lengths_later(completions, scale=1, **kwargs):
    return lengths(None, completions, scale)


class Lengths:
    async def __call__(self, **kwargs):
        return lengths(None, kwargs["completions"])


lengths_object, lengths_partial = Lengths(), partial(lengths_later, scale=1)


def by_task(completions, task, **kwargs):
    return [{"maths": 2.0, "code": float("nan"), None: None}[each] for each in task]


def one_for_all(completions, **kwargs):
    return [1.0]


ARRIVED = []


async def judge(response, row):
    """Answers only once three calls are under way together."""
    ARRIVED.append(response)
    while len(ARRIVED) < 3 or response == "hang":
        await asyncio.sleep(0.01)
    return 1.0


def wraps_judge(response, row):
    return asyncio.sleep(0, 1.0) if response == "first" else judge(response, row)


def takes_one(response):
    return 0.0


def leaves_a_mark(response, row):
    Path(row["file"]).touch()
    return len(response)
