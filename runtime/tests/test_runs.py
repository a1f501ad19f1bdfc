import json
import re

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from galley import InputError
from galley.ops.evaluate import evaluate_recipe
from galley.run.export import export_run
from galley.run.folder import RunFolder
from galley.trainer.trainer import Trainer
from support.runs import SMALL, cli, exported, small_recipe, train, without_timing
from support.sessions import around_grpo


def stop_at(monkeypatch, stop):
    def interrupted(number, step):
        if number == stop:
            raise KeyboardInterrupt
        return step()

    around_grpo(monkeypatch, interrupted)


@pytest.mark.parametrize(("stop", "dtype"), [(2, "float32"), (4, "float32"), (5, "bfloat16")])
def test_a_resumed_run_ends_as_an_unbroken_one(stop, dtype, tmp_path, monkeypatch):
    overrides = [
        f"trainer.dtype={dtype}",
        "run.steps=6",
        "checkpoint.every=2",
        "algorithm.kl_coef=0.1",
        "algorithm.minibatches=2",
        "optimizer.schedule=cosine",
    ]
    unbroken = train(tmp_path / "unbroken", *overrides)
    with monkeypatch.context() as patch:
        stop_at(patch, stop)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "broken", *overrides)
    with (tmp_path / "broken/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "half a li')
    resumed = train(tmp_path / "broken", *overrides)
    torch.testing.assert_close(exported(resumed), exported(unbroken), rtol=0, atol=0)
    assert without_timing(resumed.metrics) == without_timing(unbroken.metrics)
    samples = [(run.run_dir / "samples.jsonl").read_text() for run in (resumed, unbroken)]
    assert samples[0] == samples[1]
    kept = sorted(path.name for path in (tmp_path / "broken/checkpoints").iterdir())
    assert kept == ["step-000004", "step-000006"]


def test_a_finished_run_says_so_and_more_steps_continue_it(tmp_path, capsys):
    first = train(tmp_path)
    assert train(tmp_path).metrics == first.metrics
    assert "finished at step 3" in capsys.readouterr().out
    longer = train(tmp_path, "run.steps=5").metrics
    assert longer[:4] == first.metrics
    assert [step["step"] for step in longer] == list(range(6))


def test_a_failed_save_leaves_the_previous_checkpoint(tmp_path, monkeypatch):
    train(tmp_path, "checkpoint.keep=1")
    save = Trainer.save

    def failing(self, folder, **options):
        save(self, folder, **options)
        raise OSError("No space left on device")

    monkeypatch.setattr(Trainer, "save", failing)
    with pytest.raises(OSError, match="No space"):
        train(tmp_path, "checkpoint.keep=1", "run.steps=4")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000003"]


def test_another_recipe_is_refused_and_fresh_sets_the_run_aside(tmp_path):
    old = train(tmp_path / "run")
    with pytest.raises(InputError, match=r"run.seed: 0 -> 1"):
        train(tmp_path / "run", "run.seed=1")
    new = train(tmp_path / "run", "run.seed=1", fresh=True)
    assert without_timing(new.metrics) != without_timing(old.metrics)
    (aside,) = tmp_path.glob("run.*")
    assert list(map(json.loads, (aside / "metrics.jsonl").read_text().splitlines())) == old.metrics


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="not a Galley run"):
        train(tmp_path, fresh=True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_newer_format_is_refused(tmp_path):
    train(tmp_path)
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade Galley"):
        train(tmp_path)


def test_validation_runs_first_regularly_and_last(tmp_path):
    metrics = train(tmp_path, "run.steps=5", "validation.every=2").metrics
    assert [step["step"] for step in metrics if "val/accuracy" in step] == [0, 2, 4, 5]


def test_tensorboard_gets_the_metrics(tmp_path):
    metrics = train(tmp_path, "logging.tensorboard=true").metrics[1:]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/reward")
    logged = {event.step: event.value for event in events}
    assert logged == pytest.approx({step["step"]: step["train/reward"] for step in metrics})


@pytest.mark.slow
def test_piped_output_is_plain_and_wandb_gets_the_metrics(tmp_path):
    run = cli("train", "--family", "qwen3", *SMALL, "logging.wandb_project=tests", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "\x1b" not in run.stdout
    assert "\nstep 2/3  reward 0." in run.stdout
    assert re.search(r"Held-out accuracy: 0.0% \[0.0, [\d.]+\] \(step 0\) -> ", run.stdout)
    assert (tmp_path / run.stdout.splitlines()[-1].removeprefix("Model: ")).is_dir()
    (log,) = tmp_path.glob("runs/*/wandb/offline-run-*/*.wandb")
    last = json.loads((log.parents[2] / "metrics.jsonl").read_text().splitlines()[-1])
    assert str(last["train/grad_norm"]).encode() in log.read_bytes()


def test_export_writes_any_saved_step(tmp_path):
    early = exported(train(tmp_path / "short", "run.steps=2"))
    last = exported(train(tmp_path / "run", "checkpoint.every=2"))

    def export(name, step=None, dtype="auto"):
        export_run(tmp_path / "run", tmp_path / name, step, dtype)
        return load_file(tmp_path / name / "model.safetensors")

    torch.testing.assert_close(export("newest"), last, rtol=0, atol=0)
    torch.testing.assert_close(export("second", step=2), early, rtol=0, atol=0)
    rounded = {name: tensor.bfloat16() for name, tensor in last.items()}
    torch.testing.assert_close(export("small", dtype="bfloat16"), rounded, rtol=0, atol=0)
    with pytest.raises(InputError, match="Saved steps: 2, 3"):
        export("missing", step=1)
    refused = cli("export", tmp_path / "run", "--out", tmp_path / "short")
    assert (refused.returncode, "not empty" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_eval_measures_a_recipe_before_and_a_run_after_training(checkpoint, tmp_path):
    first, *_, last = train(tmp_path, f"model.path={checkpoint}", "optimizer.lr=0.01").metrics
    before = evaluate_recipe(small_recipe(tmp_path, f"model.path={checkpoint}"))
    after = json.loads(cli("eval", tmp_path, "--json", cwd=tmp_path).stdout)
    assert before["val/reward"] == first["val/reward"] != last["val/reward"] == after["val/reward"]


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder.claim(small_recipe(tmp_path), fresh=False):
        for fresh in (False, True):
            with pytest.raises(InputError, match="Another process"):
                train(tmp_path, fresh=fresh)


def test_a_finished_run_without_checkpoints_is_not_overwritten(tmp_path):
    train(tmp_path, "checkpoint.every=null")
    with pytest.raises(InputError, match="--fresh"):
        train(tmp_path, "checkpoint.every=null", "run.steps=4")
