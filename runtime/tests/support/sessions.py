"""Starts a recipe's workers or its session without a run folder, and hooks into GRPO's steps."""

from contextlib import contextmanager
from types import SimpleNamespace

from galley.algorithms.registry import BUILTINS
from galley.run.inputs import open_inputs
from galley.run.resources import POLICY, fit_on, open_resources, open_workers, training_specs
from galley.session import AttachedSession
from galley.trainer.trainer import Trainer


def _specs(inputs, workers):
    fit = fit_on(workers, inputs.recipe, inputs.source, inputs.teacher)
    return training_specs(inputs, inputs.recipe.algorithm.needs.models, fit)


@contextmanager
def open_job(recipe, trimmed_folder):
    """Starts only the workers, and leaves it to the test to load a model."""
    with open_inputs(recipe, trimmed_folder) as inputs, open_workers(inputs) as (workers, _):
        spec = _specs(inputs, workers)[POLICY]
        yield SimpleNamespace(
            workers=workers,
            source=inputs.source,
            start_trainer=lambda role: Trainer(workers, role, spec),
        )


@contextmanager
def open_session(recipe, trimmed_folder):
    with open_inputs(recipe, trimmed_folder) as inputs, open_workers(inputs) as (workers, _):
        specs = _specs(inputs, workers)
        with open_resources(inputs, workers, specs, ()) as resources:
            yield AttachedSession(resources)


def trainers_of(session):
    return session._resources.trainers


def perform(session, function, *arguments, step=1):
    """Calls `function(session, *arguments)` as a training step, and returns the step's metrics."""
    return session.perform(lambda session: function(session, *arguments), "train", step).metrics


def around_grpo(monkeypatch, wrapper, function="train_step"):
    """Has GRPO call `wrapper(step_number, original)` in place of one of its two functions."""
    original = getattr(BUILTINS["grpo"], function)

    def wrapped(session):
        return wrapper(session.step_number, lambda: original(session))

    monkeypatch.setitem(BUILTINS, "grpo", BUILTINS["grpo"]._replace(**{function: wrapped}))
