"""A reward and an environment in which one episode in eight takes ten times as long."""

import asyncio
import random
import time
from collections.abc import Mapping
from typing import Any

from galley.rewards import hashed

USUAL_SECONDS, SLOW_SHARE, SLOWDOWN = 0.5, 1 / 8, 10


def _seconds() -> float:
    return USUAL_SECONDS * (SLOWDOWN if random.random() < SLOW_SHARE else 1)


async def slow_reward(response: str, row: Mapping[str, Any]) -> float:
    await asyncio.sleep(_seconds())
    return hashed(response, row)


class SlowEnvironment:
    """Answers the model's first turn, after a wait."""

    def reset(self) -> None:
        self._has_answered = False

    def get_user_message(self, reply: str) -> str | None:
        if self._has_answered:
            return None
        time.sleep(_seconds())
        self._has_answered = True
        return "Go on."
