"""Defines what an agent tells the rewards about an episode, besides the model's last turn."""

import inspect
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

from galley.pickling import dumps
from galley.rewards.results import RewardResult
from galley.user_code import run_file


@dataclass(frozen=True)
class EnvironmentCopy:
    """Carries an environment, as its episode left it, to the rewards that take `environments`."""

    file: str
    """The file that defines its class, or nothing for a built-in one."""
    pickled: bytes

    def load(self) -> Any:
        if self.file:
            run_file(Path(self.file))
        kind, attributes = pickle.loads(self.pickled)
        environment: Any = object.__new__(kind)
        _skip_finaliser(environment)
        for name, value in attributes.items():
            unpickler = pickle.Unpickler(BytesIO(value))
            with suppress(Exception):  # much that pickles does not unpickle
                object.__setattr__(environment, name, unpickler.load())
            for part in unpickler.memo.copy().values():
                _skip_finaliser(part)
        return environment


_copy_ids: set[int] = set()


def _skip_finaliser(copy: object) -> None:
    """Keeps a copy's `__del__` from running, since the original still owns all that it would free.

    The copy keeps its class, so that it compares as the original does.
    """
    kind: Any = type(copy)
    if not inspect.isfunction(finaliser := getattr(kind, "__del__", None)):
        return

    def unless_copied(instance: object) -> None:
        if id(instance) in _copy_ids:
            _copy_ids.remove(id(instance))
        else:
            finaliser(instance)

    _copy_ids.add(id(copy))
    if finaliser.__code__ is not unless_copied.__code__:
        kind.__del__ = unless_copied


def copy_environment(environment: object) -> bytes:
    """Pickles an environment without the attributes that cannot be, such as a connection."""
    state: Any = object.__getstate__(environment)  # a pair if the class has slots
    attributes = {}
    for part in state if isinstance(state, tuple) else [state]:
        for name, value in (part or {}).items():
            with suppress(Exception):
                attributes[name] = dumps(value)
    return dumps((type(environment), attributes))


@dataclass(frozen=True)
class AgentResult:
    """Holds an episode's conversation, and what its environment or program made of it."""

    messages: list[dict[str, Any]] = field(default_factory=list)
    """The conversation, up to and with the model's last turn."""
    prompt_length: int = 0
    """So many of the messages came before the model's first turn."""
    opens_thinking: bool = False
    """True if the template began a thinking block for the last turn."""
    reward: RewardResult | None = None
    """The reward of the environment or the program, or the failure that left it without one."""
    label: str = "agent"
    """The name of that reward in the metrics."""
    environment: EnvironmentCopy | None = None


def conversation(
    prompt: Sequence[Mapping[str, Any]], response: str, agent: AgentResult | None
) -> list[dict[str, Any]]:
    """Returns an episode's messages. Without an agent, they are the prompt and one reply."""
    reply = {"role": "assistant", "content": response}
    return agent.messages if agent else [*map(dict, prompt), reply]


@dataclass(frozen=True)
class AgentScoring:
    """Says what becomes of the rewards that a recipe's agent gives by itself."""

    replaces_function: bool = False
    """True if such a reward takes the place of `reward.function`."""
    added: tuple[str, ...] = ()
    """Otherwise, the labels of those that are added to it."""
