"""Maps `algorithm.name` to the functions of a built-in algorithm."""

from typing import NamedTuple

from galley.algorithms import distill, dpo, grpo, ppo, sft
from galley.run.loop import BUILT_IN
from galley.run.training_run import TrainResult
from galley.session import Session, StepFunction, default_validation


class Builtin(NamedTuple):
    train_step: StepFunction
    validate: StepFunction = default_validation


BUILTINS = {
    "grpo": Builtin(grpo.train_step),
    "ppo": Builtin(ppo.train_step),
    "dpo": Builtin(dpo.train_step, dpo.validate),
    "sft": Builtin(sft.train_step),
    "distill": Builtin(distill.train_step, distill.validate),
}


def run_builtin(session: Session) -> TrainResult:
    """Runs the algorithm that the session's recipe names."""
    return session.run(*BUILTINS[session.recipe.algorithm.name], name=BUILT_IN)
