"""Finds the function that `reward.function` names, and the convention by which it is called."""

import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from galley import rewards
from galley.errors import InputError, suggest
from galley.rewards.pickling import Functions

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
    prompt: str | list[dict[str, Any]] = ""
    """This and the fields below are filled only for a function that scores groups."""
    token_ids: list[list[int]] = field(default_factory=list)
    trainer_state: TrainerState = TrainerState()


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
    return repeated | {
        "completions": [
            text if isinstance(call.prompt, str) else [{"role": "assistant", "content": text}]
            for text in call.responses
        ],
        "completion_ids": deepcopy(call.token_ids),
        "trainer_state": call.trainer_state,
    }


def local_files(module_names: Collection[str]) -> list[Path]:
    """Returns the files of these modules, less those of Python, its packages and Galley."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    libraries = [Path(folder).resolve() for folder in installed]
    libraries.append(Path(rewards.__file__).resolve().parents[1])
    # A lazy module would import more if it were asked for an attribute in the usual way.
    names = (inspect.getattr_static(sys.modules[name], "__file__", None) for name in module_names)
    files = {Path(name).resolve() for name in names if isinstance(name, str)}
    return sorted(f for f in files if f.is_file() and not any(map(f.is_relative_to, libraries)))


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
        key: value for key, value in _run_file(Path(file)).items() if callable(value)
    }
    if name not in functions:
        raise InputError(f"{file} has no function '{name}'. {suggest(name, functions)}")
    return functions[name]


@cache
def _run_file(path: Path) -> dict[str, Any]:
    name = f"galley_reward_{path.stem}"
    while name in sys.modules:  # a file of the same name in another folder
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"There is no Python file {path.resolve()} to take the reward from.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # The modules beside the file come after installed ones, and before the working directory's.
    sys.path.append(str(path.parent))
    sys.path.sort(key=lambda folder: Path(folder).resolve() == Path.cwd())
    try:
        spec.loader.exec_module(module)
    except InputError as error:
        raise InputError(f"{path} does not load: {error}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} does not load: {type(error).__name__}: {error}") from None
    return vars(module)
