"""Finds the function that `reward.function` names, and the convention by which it is called."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from galley import rewards
from galley.errors import InputError, suggest
from galley.rewards.agent_result import AgentResult
from galley.rewards.pickling import Functions
from galley.user_code import run_file

TRL_PARAMETERS = {"prompts", "completions", "completion_ids"}


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` by which TRL's rewards follow a run's progress."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


@dataclass(frozen=True)
class Call:
    """One call of one reward function, on one response or on all the responses of a group."""

    term: int
    """The function's place in `Reward.terms`."""
    row: Mapping[str, Any]
    responses: list[str]
    messages: list[dict[str, Any]] | None = None
    """The whole conversation, for a function of one response that asks for it."""
    prompt: str | list[dict[str, Any]] = ""
    """This and the fields below are filled only for a function that scores groups."""
    token_ids: list[list[int]] = field(default_factory=list)
    trainer_state: TrainerState = TrainerState()
    episodes: list[AgentResult] = field(default_factory=list)
    """What an agent says of each response's episode."""


class RewardFunction:
    """Calls a function that was written for Galley, verl or TRL with the arguments it expects."""

    def __init__(self, reference: str, arguments: Mapping[str, Any], passed: Functions) -> None:
        """Finds the function. `passed` holds a program's own, by their name in the recipe."""
        self._function = passed[reference] if reference in passed else _find(reference)
        self._arguments = arguments
        try:
            signature = inspect.signature(self._function)
        except ValueError:
            raise InputError(
                f"The reward {reference} has no signature. Wrap it in a Python function."
            ) from None
        self._names = signature.parameters.keys()
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        self._convention = self._find_convention(signature)
        self.scores_groups = self._convention == "trl"
        declared = signature.parameters.get("completions")
        self.takes_messages = bool(declared and "dict" in str(declared.annotation).lower())
        """True if the function's type annotation asks for messages, as TRL's own do."""
        wanted = self._names - arguments.keys()
        self.takes_conversation = not self.scores_groups and "messages" in wanted
        self.takes_environments = self.scores_groups and (
            self._takes_any or "environments" in wanted
        )
        self.needs_environments = (
            self.scores_groups
            and "environments" in wanted
            and signature.parameters["environments"].default is signature.empty
        )
        try:
            # Which columns a function of TRL's will be given is not known before the data is read.
            check = signature.bind_partial if self.scores_groups else signature.bind
            self._apply(check, Call(0, {}, [""]), {})
        except TypeError as error:
            raise InputError(
                f"The reward {reference}{signature} cannot be called: {error}. It should take "
                "(response, row), TRL's (completions, **kwargs) or the arguments of verl's "
                "compute_score, and then its own."
            ) from None

    def __call__(self, call: Call, loggers: Mapping[str, Callable[..., None]]) -> Any:
        """Calls the function. `loggers` holds TRL's `log_metric` and `log_extra`."""
        return self._apply(self._function, call, loggers)

    def _find_convention(self, signature: inspect.Signature) -> Literal["galley", "trl", "verl"]:
        if "solution_str" in self._names:
            return "verl"
        # A later `response` may be a column of the data.
        if "row" in self._names or next(iter(self._names), None) == "response":
            return "galley"
        if TRL_PARAMETERS & (self._names - self._arguments.keys()):
            return "trl"
        try:
            signature.bind_partial("", {})
        except TypeError:
            return "trl" if self._takes_any else "galley"
        return "galley"

    def _apply(self, target: Callable[..., Any], call: Call, loggers: Mapping[str, Any]) -> Any:
        # Calls that reach a worker together share their row, and a function may change it.
        row, arguments = deepcopy(call.row), deepcopy(self._arguments)
        if self.takes_conversation:
            arguments = {**arguments, "messages": deepcopy(call.messages)}
        if self._convention == "galley":
            return target(call.responses[0], row, **arguments)
        if self._convention == "trl":
            offered = {**_trl_arguments(call), **loggers}
        else:
            offered = {
                "data_source": row.get("data_source"),
                "solution_str": call.responses[0],
                "ground_truth": row.get("answer"),
                "extra_info": row.get("extra_info") or {},
            }
        wanted = {k: v for k, v in offered.items() if self._takes_any or k in self._names}
        return target(**{**wanted, **arguments})


def _trl_arguments(call: Call) -> dict[str, Any]:
    columns = {k: v for k, v in call.row.items() if k not in ("prompt", "completion")}
    repeated = {
        name: [deepcopy(value) for _ in call.responses]
        for name, value in (columns | {"prompts": call.prompt}).items()
    }
    offered = repeated | {
        "completions": [
            text if isinstance(call.prompt, str) else [{"role": "assistant", "content": text}]
            for text in call.responses
        ],
        "completion_ids": deepcopy(call.token_ids),
        "trainer_state": call.trainer_state,
    }
    if episodes := deepcopy(call.episodes):
        offered["prompts"] = [each.messages[: each.prompt_length] for each in episodes]
        offered["completions"] = [each.messages[each.prompt_length :] for each in episodes]
    if copies := [each.environment.load() for each in episodes if each.environment]:
        offered["environments"] = copies
    return offered


def _find(reference: str) -> Callable[..., Any]:
    file, separator, name = reference.rpartition(":")
    if file == "python":
        raise InputError(
            f"The reward {reference} is a function that a program passes as reward=, and a run "
            "folder does not store it. Run that program, or name the function as file.py:name."
        )
    if not separator:
        if reference not in rewards.__all__:
            raise InputError(
                f"There is no built-in reward '{reference}'. {suggest(reference, rewards.__all__)} "
                "Your own is written file.py:name."
            )
        built_in: Callable[..., Any] = getattr(rewards, reference)
        return built_in
    functions: dict[str, Callable[..., Any]] = {
        key: value for key, value in run_file(Path(file)).items() if callable(value)
    }
    if name not in functions:
        raise InputError(f"{file} has no function '{name}'. {suggest(name, functions)}")
    return functions[name]
