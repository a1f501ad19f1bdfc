"""Kills, signals, limits of time, memory and disk, and outages."""

import gc
import json
import math
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from galley import RunError
from galley.algorithms.losses import LikelihoodLoss, PolicyLoss
from galley.journal import read_journal
from galley.packing.batch import Sample
from galley.run import trackers
from support import faults
from support.memory import TensorPeak
from support.models import start_trainer
from support.ray_cluster import free_port, kill_tree, wait_for
from support.runs import SMALL, cli, train, without_timing
from support.sessions import around_grpo

full = pytest.mark.full

TWO_RANKS = "cluster.devices_per_node=2"
ALGORITHMS = {
    "grpo": ["qwen3/tiny", *SMALL, "algorithm.kl_coef=0.1", "algorithm.minibatches=2"],
    "ppo": ["qwen3/tiny-ppo", *SMALL, "algorithm.kl_coef=0.1", "checkpoint.background=true"],
    "dpo": ["qwen3/tiny-dpo", "algorithm.rows_per_step=16", "validation.rows=8"],
}
BACKENDS = {"fsdp": [TWO_RANKS], "megatron": [TWO_RANKS, "trainer={backend: megatron, pp: 2}"]}


def start(folder, *keys):
    command = [sys.executable, "-m", "galley", "train", *keys, f"run.dir={folder}"]
    with folder.with_suffix(".log").open("a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)


def steps_in(folder):
    return len(read_journal(folder / "metrics.jsonl"))


def ranks_of(driver):
    under = psutil.Process(driver.pid).children(recursive=True)
    return [p for p in under if p.ppid() != driver.pid and "galley.watchdog" not in p.cmdline()]


def assert_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(lambda: all(map(is_gone, processes)), 30)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("algorithm", "backend", "kills"),
    [
        pytest.param("ppo", "fsdp", 3, marks=pytest.mark.slow),
        *(pytest.param(a, b, 9, marks=full) for a in ALGORITHMS for b in BACKENDS),
    ],
)
def test_a_run_that_is_killed_at_random_ends_as_an_unbroken_one(
    algorithm, backend, kills, tmp_path
):
    chance, folder = random.Random(f"{algorithm} {backend} {kills}"), tmp_path / "killed"
    keys = [
        *ALGORITHMS[algorithm],
        *BACKENDS[backend],
        f"run.steps={6 * kills}",
        "checkpoint.every=2",
    ]
    keys += ["optimizer.schedule=cosine", "checkpoint.keep=1", "run.max_restarts=99"]
    victims = (["rank", "driver", "rank"] * kills)[:kills]
    driver, in_saves = start(folder, *keys), 0

    def wait_until(condition):
        while not condition():
            assert driver.poll() is None, folder.with_suffix(".log").read_text()
            time.sleep(0.002)

    try:
        for number, victim in enumerate(victims):
            log = folder.with_suffix(".log")
            seen = log.read_text().count("s/step")
            wait_until(lambda: log.read_text().count("s/step") > seen)  # noqa: B023
            if number % 2:
                wait_until(lambda: list(folder.glob("checkpoints/.step-*.partial")))
            time.sleep(chance.uniform(0, 0.02 if number % 2 else 0.4))
            everyone = psutil.Process(driver.pid).children(recursive=True)
            target = chance.choice(ranks_of(driver)) if victim == "rank" else driver
            in_saves += bool(list(folder.glob("checkpoints/.step-*")))
            target.kill()
            if victim == "driver":
                driver.wait()
                assert_gone(everyone)
                driver = start(folder, *keys)
            else:
                done = victims[: number + 1].count("rank")
                wait_until(lambda: log.read_text().count("Restart") == done)  # noqa: B023
        assert driver.wait() == 0, log.read_text()
    finally:
        kill_tree(driver.pid)
    print(f"{kills} kills, {in_saves} of them in a save")
    unbroken = tmp_path / "unbroken"
    assert start(unbroken, *keys).wait() == 0
    for file in (
        "model/model.safetensors",
        *(p.relative_to(unbroken) for p in unbroken.glob("checkpoints/*/*/*")),
    ):
        torch.testing.assert_close(
            load_file(folder / file), load_file(unbroken / file), rtol=0, atol=0
        )
    histories = [without_timing(read_journal(run / "metrics.jsonl")) for run in (folder, unbroken)]
    assert histories[0] == histories[1]


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 1), pytest.param(signal.SIGINT, 130, marks=full)]
)
def test_a_signal_to_every_process_saves_and_leaves_none(number, status, tmp_path):
    folder = tmp_path / "run"
    driver = start(
        folder, "qwen3/tiny", *SMALL, TWO_RANKS, "run.steps=9999", "checkpoint.every=null"
    )
    try:
        wait_for(lambda: steps_in(folder) > 2)
        everyone = psutil.Process(driver.pid).children(recursive=True)
        os.killpg(driver.pid, number)  # as a terminal does
        for process in everyone if number == signal.SIGTERM else ():  # and a scheduler
            process.send_signal(number)
        assert driver.wait(60) == status
    finally:
        kill_tree(driver.pid)
    last = read_journal(folder / "metrics.jsonl")[-1]
    assert f"saved after step {last['step']}" in folder.with_suffix(".log").read_text()
    assert [path.name for path in folder.glob("checkpoints/*")] == [f"step-{last['step']:06d}"]
    assert not last["train/reward_errors"]
    assert_gone(everyone)


def during_step(monkeypatch, wanted, action):
    around_grpo(monkeypatch, lambda n, step: (n == wanted and action(), step())[1])


def test_a_second_ctrl_c_stops_at_once(tmp_path, monkeypatch):
    during_step(monkeypatch, 2, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    assert (steps_in(tmp_path), list(tmp_path.glob("checkpoints/*"))) == (2, [])
    assert signal.getsignal(signal.SIGINT) == handler


def test_ctrl_c_in_the_last_step_finishes_and_is_not_swallowed(tmp_path, monkeypatch):
    during_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, "run.steps=1")
    assert (tmp_path / "model/model.safetensors").exists()


def test_a_frozen_rank_times_out_even_on_a_large_task_and_other_forks_can_be_ended(checkpoint):
    workers, _ = start_trainer(checkpoint, devices=2)
    own = multiprocessing.get_context("forkserver").Process(target=time.sleep, args=(60,))
    own.start()
    own.terminate()
    own.join(30)
    assert own.exitcode == -signal.SIGTERM
    os.kill(workers.call("asking", faults.process_id)[1], signal.SIGSTOP)
    workers.pool.timeout_seconds = 2
    with pytest.raises(RunError, match="from rank 1"):
        workers.call("a large task", partial(faults.ignore, bytes(2**23)))


def test_a_time_limit_saves_while_there_is_time(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def ten_minutes(number, step):
        clock.now += 600
        return step()

    monkeypatch.setattr("galley.run.stopping.time", clock)
    around_grpo(monkeypatch, ten_minutes)
    with pytest.raises(RunError, match=r"for run\.max_minutes, and saved after step 3"):
        train(tmp_path, "run.steps=5", "run.max_minutes=55")
    assert train(tmp_path, "run.steps=5", "run.max_minutes=55").metrics[-1]["step"] == 5


@pytest.mark.parametrize("layout", [{}, {"backend": "megatron", "pp": 2, "devices": 2}], ids=str)
def test_an_update_that_is_not_finite_is_skipped_by_every_rank(checkpoint, layout):
    _, trainer = start_trainer(checkpoint, {"weight_decay": 0.1}, **layout)
    samples = [Sample(prompt=(1, 2), response=np.array([3, 4]), loss_mask=np.ones(2, bool))]

    def update(loss):
        trainer.accumulate(samples, loss)
        return trainer.step(0.1)

    before = trainer.weights()
    for spoilt in (faults.InfiniteGradient([None]), faults.InfiniteLoss([None])) * 2:
        assert math.isnan(update(spoilt))
    torch.testing.assert_close(trainer.weights(), before, rtol=0, atol=0)
    _, untouched = start_trainer(checkpoint, {"weight_decay": 0.1}, **layout)
    untouched.accumulate(samples, LikelihoodLoss([None], 2))
    assert update(LikelihoodLoss([None], 2)) == untouched.step(0.1)
    torch.testing.assert_close(trainer.weights(), untouched.weights(), rtol=0, atol=0)
    for _ in range(4):
        update(faults.InfiniteLoss([None]))
    with pytest.raises(RunError, match="not finite in 5 updates in a row"):
        update(faults.InfiniteLoss([None]))


def test_a_skipped_update_is_announced_and_the_journal_stays_json(tmp_path, monkeypatch, capsys):
    loss = PolicyLoss.__call__
    monkeypatch.setattr(PolicyLoss, "__call__", lambda *a: {"loss": loss(*a)["loss"] * math.inf})
    train(tmp_path, "run.steps=1")
    assert "this update is skipped" in capsys.readouterr().out
    last = (tmp_path / "metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last, parse_constant=pytest.fail)["train/grad_norm"] is None


@pytest.mark.parametrize("devices", [1, 2])
def test_out_of_memory_names_the_phase_and_the_keys(checkpoint, devices):
    workers, _ = start_trainer(checkpoint, devices=devices)
    with pytest.raises(
        RunError, match=r"Out of memory on rank \d during policy.compute.*trainer.recompute"
    ):
        workers.call("policy.compute", faults.allocate_too_much)


@full
@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small filesystem")
def test_a_full_disk_gets_a_plain_message_and_loses_nothing(tmp_path):
    command = f"{sys.executable} -m galley train qwen3/tiny {' '.join(SMALL)}"
    command += " run.dir=disk/run checkpoint.every=1"
    script = f"""mkdir disk; mount -t tmpfs -o size=3m none disk
        {command}; echo "status $?"; mount -o remount,size=30m disk; {command}"""
    result = subprocess.run(
        ["unshare", "-m", "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stderr.startswith("Error: The disk filled up"), result.stderr
    assert "status 1" in result.stdout
    assert "Resuming after step 1" in result.stdout
    assert result.returncode == 0


@full
def test_an_unreachable_hub_gets_a_plain_message_without_the_token(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"http://me:a-long-password@127.0.0.1:{free_port()}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", "not-a-real-token")
    result = cli("train", "smollm2/quickstart", cwd=tmp_path)
    assert result.returncode == 2
    assert "Check the name, the network and HF_TOKEN" in result.stderr
    assert not re.search(
        "Traceback|a-long-password|not-a-real-token", result.stdout + result.stderr
    )


@full
def test_a_wandb_outage_does_not_stop_training_or_store_the_key(tmp_path, monkeypatch):
    key = "5e" * 20
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", key)
    script = "import galley.cli, galley.run.trackers as t; t.WANDB_SECONDS = 5.0; galley.cli.main()"
    keys = ["train", "qwen3/tiny", *SMALL, "logging.wandb_project=p", "run.dir=run"]
    result = subprocess.run(
        [sys.executable, "-c", script, *keys], cwd=tmp_path, capture_output=True
    )
    assert result.returncode == 0, result.stderr
    assert b"Weights & Biases did not start" in result.stdout
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert key.encode() not in stored + result.stdout + result.stderr


@pytest.mark.parametrize("offline", [True, False])
def test_wandb_gets_each_step_once_across_a_crash_and_a_failing_call(
    offline, tmp_path, monkeypatch
):
    sent = []

    def log(metrics, step, commit):
        if commit:  # a table of samples goes before its step's metrics
            sent.append(step)
        if step == 1:
            raise ConnectionError("gone")

    def start_wandb(recipe, folder):
        (folder.path / "wandb").mkdir(exist_ok=True)
        return SimpleNamespace(
            log=log,
            finish=lambda exit_code: None,
            offline=offline,
            step=0 if offline else len(sent),
        )

    monkeypatch.setattr(trackers, "_start_wandb", start_wandb)
    keys = ["logging.wandb_project=p", "run.steps=5", "checkpoint.every=2"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        during_step(patch, 4, lambda: 1 / 0)
        train(tmp_path, *keys)
    train(tmp_path, *keys)
    assert sent == [0, 1, 2, 3, 4, 5]


@full
def test_memory_is_flat_over_300_steps(tmp_path, monkeypatch):
    seen = {}

    def measured(number, step):
        if number in (50, 300):
            seen[number] = (
                faults.tensor_bytes(None),
                len(gc.get_objects()),
                psutil.Process().memory_info().rss,
            )
        return step()

    around_grpo(monkeypatch, measured)
    train(tmp_path, "run.steps=300", "checkpoint.every=20", "algorithm.kl_coef=0.1")
    assert seen[300] == pytest.approx(seen[50], rel=0.02)


def test_saving_and_resuming_do_not_raise_the_peak(tmp_path):
    def peak(name, *keys):
        with TensorPeak() as memory:
            train(tmp_path / name, "model.trim.params=1M", *keys)
        gc.collect()
        return memory.peak

    plain = peak("plain", "run.steps=2", "checkpoint.every=null")
    assert peak("saved", "run.steps=1") <= plain
    assert peak("saved", "run.steps=2") <= plain
