"""Checkpoints that are written while training goes on."""

import operator
import signal
import threading
from functools import partial

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from galley import RunError
from galley.run import loop
from galley.run.checkpoints import saved_checkpoints
from galley.trainer import backend
from galley.trainer.trainer import Trainer
from support.runs import train
from support.sessions import around_grpo

KEYS = ["checkpoint.every=1", "checkpoint.keep=9"]
BACKGROUND = [*KEYS, "checkpoint.background=true"]


def contents(run):
    """state.json has each file's digest, but the order of a file's metadata varies."""
    return {
        (step, file.parent.name, file.name): load_file(file)
        for step, folder in saved_checkpoints(run / "checkpoints").items()
        for file in folder.glob("*/*")
    }


@pytest.fixture
def after_step(monkeypatch):
    """Each write stalls until the next step has changed the weights. Actions go by step."""
    stepped, actions = threading.Semaphore(0), {3: lambda: stepped.release()}
    save = backend.save_state

    def stalled(*args):
        assert stepped.acquire(timeout=60)
        return save(*args)

    def then(number, step):
        report = step()
        if number > 1:
            stepped.release()
        actions.get(number, list)()
        return report

    monkeypatch.setattr(backend, "save_state", stalled)
    around_grpo(monkeypatch, then)
    return actions


@pytest.fixture(scope="module")
def foreground(tmp_path_factory):
    return contents(train(tmp_path_factory.mktemp("run"), *KEYS).run_dir)


@pytest.mark.parametrize("keys", [[], ["trainer.offload_optimizer=true"]], ids=str)
def test_a_checkpoint_holds_its_own_step_though_training_went_on(
    keys, foreground, after_step, tmp_path
):
    train(tmp_path, *BACKGROUND, *keys)
    assert len(foreground) == 3
    torch.testing.assert_close(contents(tmp_path), foreground, rtol=0, atol=0)


def test_an_error_in_the_next_step_does_not_cost_the_checkpoint(after_step, tmp_path):
    after_step[2] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, *BACKGROUND)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000001"]


def test_a_written_checkpoint_outlasts_its_ranks(tmp_path, monkeypatch):
    train_step = loop.Loop._train

    def fail_second(self, algorithm, step):
        if step == 2:
            self._resources.trained["policy"].finish_writing()
            self._resources.workers.call("failing", partial(operator.truediv, 1))
        return train_step(self, algorithm, step)

    monkeypatch.setattr(loop.Loop, "_train", fail_second)
    with pytest.raises(RunError, match="failing"):
        train(tmp_path, *BACKGROUND, "cluster.devices_per_node=2")
    assert sorted(path.name for path in tmp_path.glob("checkpoints/step-000001/**/*.*")) == [
        "rank-00000.safetensors",
        "rank-00001.safetensors",
        "state.json",
    ]


def test_a_written_checkpoint_outlasts_a_failure_of_the_wait_for_it(tmp_path, monkeypatch):
    finish = Trainer.finish_writing
    monkeypatch.setattr(Trainer, "finish_writing", lambda self: (finish(self), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, *BACKGROUND)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000001"]


def test_a_stop_waits_for_the_write(tmp_path, monkeypatch):
    around_grpo(monkeypatch, lambda _, step: (signal.raise_signal(signal.SIGTERM), step())[1])
    with pytest.raises(RunError, match="saved after step 1"):
        train(tmp_path, *BACKGROUND)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000001"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(28, "No space left on device"), "The disk filled up"),
        (SafetensorError("Error while serializing: I/O error: File too large"), "File too large"),
    ],
)
def test_a_failed_write_ends_the_run_and_keeps_the_checkpoint_before(
    error, message, tmp_path, monkeypatch
):
    train(tmp_path, "run.steps=1")

    def failing(*args):
        raise error

    monkeypatch.setattr(backend, "save_state", failing)
    with pytest.raises(RunError, match=message):
        train(tmp_path, *BACKGROUND, "checkpoint.keep=1")
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000001"]


@pytest.mark.full
def test_megatron_writes_the_same_in_the_background(tmp_path):
    layout = ["trainer={backend: megatron, tp: 2}", "cluster.devices_per_node=2"]
    runs = [train(tmp_path / str(len(k)), *k, *layout).run_dir for k in (KEYS, BACKGROUND)]
    torch.testing.assert_close(*map(contents, runs), rtol=0, atol=0)
