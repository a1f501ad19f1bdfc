"""Rewards that recipes in tests name by file."""

import asyncio
import os
import subprocess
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
        sum(iter(int, 1))  # in C, where no signal handler runs
    if response == "own loop":
        return asyncio.run(asyncio.sleep(0, 7))
    if response == "child":
        subprocess.run(["sh", "-c", f"echo $$ > {row['file']}; exec sleep 600"])
    if response == "crash":
        os._exit(3)
    return 1 / len(response)


ARRIVED = []


async def judge(response, row):
    """Answers only once three calls are under way together."""
    ARRIVED.append(response)
    while len(ARRIVED) < 3 or response == "hang":
        await asyncio.sleep(0.01)
    return 1.0


def takes_one(response):
    return 0.0


def leaves_a_mark(response, row):
    Path(row["file"]).touch()
    return len(response)
