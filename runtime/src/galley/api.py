"""Runs a recipe with its built-in algorithm, which is what `galley train` does."""

from typing import TYPE_CHECKING, Any

from galley.processes import refuse_in_user_process
from galley.recipe import Recipe

if TYPE_CHECKING:
    from galley.run.training_run import TrainResult


def train(
    recipe: Recipe,
    *,
    fresh: bool = False,
    data: Any = None,
    validation: Any = None,
    reward: Any = None,
) -> "TrainResult":
    """Runs or resumes a recipe. The keywords are those of `Session`."""
    refuse_in_user_process()  # before torch is imported, which a reward's timeout may not allow
    from galley.algorithms.registry import run_builtin
    from galley.session import Session

    with Session(recipe, data=data, validation=validation, reward=reward, fresh=fresh) as session:
        return run_builtin(session)
