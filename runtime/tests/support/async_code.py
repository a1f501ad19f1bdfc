"""Rewards and an environment for asynchronous runs. Rows are numbered, and name a folder."""

import asyncio
import random
from pathlib import Path

from galley.rewards import hashed


async def uneven(response, row):
    await asyncio.sleep(0.3 if random.random() < 0.125 else 0.01)
    return hashed(response, row)


async def first_row_waits(response, row):
    while row["prompt"] == "0" and not Path(row["folder"], "go").exists():
        await asyncio.sleep(0.01)
    return hashed(response, row)


def text_for_the_first_row(response, row):
    return "good" if row["prompt"] == "0" else 1.0


class Chatty:
    """Answers a random number of times."""

    def reset(self):
        pass

    def get_user_message(self, reply):
        return "Again." if random.random() < 0.7 else None


class LateStart:
    async def reset(self, **row):
        await first_row_waits("", row)

    def get_user_message(self, reply):
        return None
