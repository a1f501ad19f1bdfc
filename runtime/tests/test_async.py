"""Asynchronous rollout, in real runs: versions, the bound, the alarm, resuming and faults."""

import json
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

import galley
from galley.algorithms import grpo
from galley.cluster.group import WorkerGroup
from galley.journal import read_journal
from galley.ops.verify.reference import (
    plain_gradients,
    plain_model,
    plain_scores,
    worst_relative_error,
)
from galley.ops.verify.rehearsal import rehearse
from galley.sampler import router
from galley.sampler.builtin import draw
from galley.sampler.replicas import ReplicaSampler
from galley.trainer.trainer import Trainer
from support import async_code, engines
from support.runs import REWARDS, SMALL, small_recipe, train, write_jsonl
from support.sessions import open_session, perform, trainers_of

slow, full, vllm = pytest.mark.slow, pytest.mark.full, pytest.mark.vllm
CODE = f"{Path(async_code.__file__)}:"
STALE = "rollout.max_staleness=2"
SPLIT = ["rollout.placement=split", "rollout.devices=1"]
TWO, THREE = "cluster.devices_per_node=2", "cluster.devices_per_node=3"
VLLM, TP2 = "rollout.engine=vllm", "trainer={backend: megatron, tp: 2}"
# About one token in fifty ends an answer, so the lengths are long-tailed.
UNEVEN = ["rollout={prompts_per_step: 2, samples_per_prompt: 2, max_new_tokens: 200, stop: [a, b]}"]
AGENT = [f"agent.environment={CODE}Chatty", "reward.function=hashed", "agent.max_tokens=1000"]


def numbered(folder, size):
    rows = [{"prompt": str(n), "folder": str(folder)} for n in range(size)]
    data = write_jsonl(folder / "rows.jsonl", rows)
    return [
        f"data.train={data}",
        "data.validation=null",
        "validation.rows=200",
        "logging.samples=1000",
    ]


def trained_rows(run):
    """Returns the step and the row of each trained answer."""
    lines = read_journal(run / "samples.jsonl")
    return [(line["step"], int(line["prompt"])) for line in lines if line["split"] == "train"]


def play_steps(session, folder, steps):
    """Returns each step's samples and metrics, and transformers' model at each version."""
    models, results = [], []
    if session.recipe.rollout.placement == "split":  # or it might finish all before each sync
        replicas = WorkerGroup(session._resources.workers.pool, "replica")
        replicas.call("planting", partial(engines.pause_while, folder / "training"))

    def step(session):
        (folder / "training").unlink(missing_ok=True)
        rollout = session.sample()
        session._sync.probe.wait()
        (folder / "training").touch()
        session._trainer("policy").export(folder / f"version-{len(models)}", torch.float32)
        models.append(plain_model(folder / f"version-{len(models)}"))
        results.append(rollout.samples)
        return grpo.update(session, rollout)

    for number in range(steps):
        (folder / f"version-{number}").mkdir()
    metrics = [perform(session, step, step=number + 1) for number in range(steps)]
    return results, metrics, models


@torch.no_grad()
def largest_error(samples, models):
    """Compares each token's recorded log-probability with a pass under its recorded version."""
    errors = []
    for sample in samples:
        versions, recorded = (
            a[sample.loss_mask] for a in (sample.policy_versions, sample.log_probs)
        )
        for version in set(versions):
            fresh = plain_scores(models[version], [sample]).outputs.numpy()
            errors.append(abs(fresh - recorded)[versions == version].max())
    return max(errors)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3", []),
        pytest.param("qwen3", [*SPLIT, TWO], marks=slow),
        pytest.param("qwen3_8", [*SPLIT, TWO], marks=full),
        pytest.param("qwen3", [*AGENT, "rollout.max_new_tokens=40"], marks=slow),
        pytest.param("qwen3_moe", [TP2, TWO], marks=full),
        pytest.param("qwen3_moe", [TP2, *SPLIT, THREE, "cluster.launcher=ray"], marks=full),
        pytest.param("smollm2", [*SPLIT, THREE, *AGENT, "rollout.max_new_tokens=40"], marks=full),
        pytest.param("qwen3", [VLLM, *SPLIT, TWO], marks=vllm),
        pytest.param("qwen3_8", [VLLM], marks=[vllm, full]),
        pytest.param("qwen3_8", [VLLM, TP2, *SPLIT, THREE, *AGENT], marks=[vllm, full]),
    ],
)
def test_each_token_has_the_log_probability_of_its_version(family, keys, tmp_path, monkeypatch):
    monkeypatch.setattr(router, "SECONDS_PER_CALL", 0)
    keys = [STALE, *UNEVEN, "optimizer.lr=0.01", "run.steps=20", *keys]
    recipe = small_recipe(tmp_path, *keys, recipe=f"{family}/tiny")
    with open_session(recipe, tmp_path / "base") as session:
        batches, metrics, models = play_steps(session, tmp_path, 6)

    for version, (samples, step) in enumerate(zip(batches, metrics, strict=True)):
        ages = version - np.concatenate([s.policy_versions[s.loss_mask] for s in samples])
        assert step["train/max_staleness"] == ages.max() <= 2
        assert step["train/staleness"] == pytest.approx(ages.mean())
        assert step.get("train/mismatch_alarm") == (0 if step["time/sync"] else None)
    samples = [sample for batch in batches for sample in batch]
    assert any(len(set(sample.policy_versions[sample.loss_mask])) > 1 for sample in samples)
    print(f"largest error {(error := largest_error(samples, models)):.1e}")
    assert error < 2e-4
    assert largest_error(samples, [models[0]] * 6) > 0.1


@vllm
@full
def test_a_kept_cache_goes_on_under_new_weights_and_serves_no_new_request(tmp_path):
    keys = [VLLM, *SPLIT, TWO, STALE, *UNEVEN, "rollout.keep_stale_cache=true", "run.steps=20"]
    keys += ["optimizer.lr=0.01", f"data.system_prompt={'Count well. ' * 24}"]
    with open_session(small_recipe(tmp_path, *keys), tmp_path / "base") as session:
        batches, metrics, models = play_steps(session, tmp_path, 8)
    samples = [sample for batch in batches for sample in batch]
    whole = [sample for sample in samples if len(set(sample.policy_versions)) == 1]
    assert any(sample.policy_versions[0] for sample in whole)
    assert largest_error(whole, models) < 2e-4
    assert largest_error([sample for sample in samples if sample not in whole], models) > 1e-2
    assert max(step["train/max_staleness"] for step in metrics) <= 2
    assert [step["train/mismatch_alarm"] for step in metrics] == [0] * 8


@pytest.mark.parametrize(
    "keys", [[], pytest.param([TP2, "trainer.pp=2", "cluster.devices_per_node=4"], marks=full)]
)
def test_the_samples_decide_whether_the_gradient_is_corrected(keys, tmp_path, monkeypatch):
    """The recipe is synchronous, and the same rollout is trained on twice."""
    gradients, step = [], Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda t, lr: gradients.append(t.gradients()) or step(t, lr)
    )
    recipe = small_recipe(tmp_path, "optimizer.lr=0.02", *keys)
    with open_session(recipe, tmp_path / "base") as session:
        rollout = session.sample()
        assert "train/corrected_fraction" not in perform(session, grpo.update, rollout)
        (tmp_path / "now").mkdir()
        trainers_of(session)["policy"].export(tmp_path / "now", torch.float32)
        assert perform(session, grpo.update, rollout)["train/corrected_fraction"] > 0

    model, rewards = plain_model(tmp_path / "now"), rollout.rewards
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    now = plain_scores(model, rollout.samples)
    sampled = torch.from_numpy(np.concatenate([sample.log_probs for sample in rollout.samples]))
    weights = (now.outputs.detach() - sampled).exp().clamp(max=2)
    (-weights * now.spread(advantages.flatten()) * now.outputs).mean().backward()
    assert worst_relative_error(gradients[1], plain_gradients(model)) < 1e-4


def test_a_slow_row_holds_up_only_the_step_at_which_it_is_due(tmp_path):
    def step(session):
        if session.step_number == 3:
            (tmp_path / "go").touch()
        return grpo.train_step(session)

    keys = [*numbered(tmp_path, 10), f"reward.function={CODE}first_row_waits", STALE]
    keys += ["data.shuffle=false", "rollout.prompts_per_step=2", "run.steps=5"]
    with galley.Session(small_recipe(tmp_path / "run", *keys)) as session:
        metrics = session.run(step).metrics
    trained = trained_rows(tmp_path / "run")
    assert Counter(row for _, row in trained) == dict.fromkeys(range(10), 4)
    assert {step for step, row in trained if row == 0} == {3}
    assert [step["data/epochs"] for step in metrics] == [0.2, 0.4, 0.6, 0.8, 1]


@slow
def test_a_group_does_not_age_before_its_first_token_but_is_not_put_off_for_ever(tmp_path):
    """Row 0 is held back until step 3 is under way. Step 2 must not wait for it, and 3 must."""
    keys = [*numbered(tmp_path, 10), "data.shuffle=false", "rollout.max_staleness=1"]
    keys += ["rollout={prompts_per_step: 2, samples_per_prompt: 2}", "run.steps=5"]
    keys += [f"agent.environment={CODE}LateStart", "reward.function=hashed", "agent.workers=8"]

    def step(session):
        if session.step_number == 3:
            threading.Timer(2, (tmp_path / "go").touch).start()
        return grpo.train_step(session)

    with galley.Session(small_recipe(tmp_path / "run", *keys)) as session:
        metrics = session.run(step).metrics
    assert {step for step, row in trained_rows(tmp_path / "run") if row == 0} == {3}
    assert max(step["train/max_staleness"] for step in metrics) == 1


@slow
def test_dynamic_sampling_takes_only_the_groups_that_it_lacks(tmp_path):
    keys = [*numbered(tmp_path, 200), f"{REWARDS}varied_for_even_rows", STALE, "run.steps=5"]
    metrics = train(tmp_path / "run", *keys, "algorithm.dynamic_sampling={max_rounds: 9}").metrics
    lines, trained = (
        read_journal(tmp_path / "run/samples.jsonl"),
        set(trained_rows(tmp_path / "run")),
    )
    groups = [lines[start : start + 4] for start in range(0, len(lines), 4)]
    useful = [group[0]["step"] for group in groups if len({a["reward"] for a in group}) > 1]
    assert Counter(useful) == dict.fromkeys(range(1, 6), 4)
    assert len(trained) == sum(step["train/sampled_groups"] for step in metrics) > 20
    assert metrics[-1]["data/epochs"] == len({row for _, row in trained}) / 200
    assert max(step["train/max_staleness"] for step in metrics) in (1, 2)


@slow
def test_groups_that_an_algorithm_leaves_too_long_are_sampled_again(tmp_path, caplog):
    keys = [*numbered(tmp_path, 100), "data.shuffle=false", "rollout.max_staleness=1"]
    with galley.Session(small_recipe(tmp_path / "run", *keys, "run.steps=6")) as session:
        metrics = session.run(lambda s: grpo.update(s, s.sample(1))).metrics
    assert max(step["train/max_staleness"] for step in metrics) <= 1
    trained = Counter(row for _, row in trained_rows(tmp_path / "run"))
    state = json.loads((tmp_path / "run/checkpoints/step-000006/state.json").read_text())
    assert list(trained.values()) == [4] * 6
    assert sorted([*trained, *state["rows_in_flight"]]) == list(range(state["data_position"]))
    assert caplog.text.count("grew older than rollout.max_staleness") == 1


@slow
@pytest.mark.parametrize("keys", [[], [*SPLIT, TWO]])
def test_validation_sees_the_present_weights_alone(keys, tmp_path):
    versions = []

    def validate(session):
        samples = session.sample(session.validation_rows).samples
        versions.append({int(v) for sample in samples for v in sample.policy_versions})

    recipe = small_recipe(tmp_path, STALE, *UNEVEN, "validation={every: 1, rows: 2}", *keys)
    with galley.Session(recipe) as session:
        session.run(grpo.train_step, validate)
    assert versions == [{0}, {1}, {2}, {3}]


@slow
def test_a_missed_sync_raises_the_alarm_although_samples_are_stale(tmp_path, monkeypatch):
    load, syncs = ReplicaSampler._load_weights, count()
    monkeypatch.setattr(ReplicaSampler, "_load_weights", lambda s: next(syncs) == 3 or load(s))
    steps = train(tmp_path, *SPLIT, TWO, STALE, "run.steps=6", "optimizer.lr=0.01").metrics[1:]
    assert [step["train/mismatch_alarm"] for step in steps] == [0, 0, 0, 1, 0, 0]
    assert any(step["train/staleness"] for step in steps)


@slow
def test_a_colocated_sampler_that_computes_another_model_raises_the_alarm(tmp_path, monkeypatch):
    scaled = draw.scaled_logits
    monkeypatch.setattr(draw, "scaled_logits", lambda logits, t: scaled(logits, 2 * t))
    steps = train(tmp_path, STALE, "run.steps=6").metrics[1:]
    assert {step["train/mismatch_alarm"] for step in steps if step["time/sync"]} == {1}


@slow
@pytest.mark.parametrize("bound", [0, 2])
def test_a_call_that_raises_gets_past_its_bad_row(bound, tmp_path):
    keys = [*numbered(tmp_path, 40), "data.shuffle=false", f"rollout.max_staleness={bound}"]
    recipe = small_recipe(tmp_path, *keys, f"reward.function={CODE}text_for_the_first_row")
    rows, errors = [], 0
    with open_session(recipe, tmp_path / "base") as session:
        for _ in range(5):
            try:
                rows += [int(episode.prompt.question) for episode in session.sample().episodes[::4]]
            except galley.InputError:
                errors += 1
    assert (errors, len(set(rows))) == (1, 16)


@pytest.mark.parametrize(("name", "digest"), [("sft", "0a3b70"), ("dpo", "508a5d")])
def test_a_change_of_algorithm_keeps_its_default_run_folder(name, digest):
    recipe = galley.load_recipe("qwen3/tiny", [f"algorithm.name={name}"])
    assert recipe.run.dir == f"runs/qwen3-tiny-{digest}"


@slow
def test_a_split_sampler_generates_while_the_trainer_computes(tmp_path):
    keys = [*SPLIT, TWO, STALE, "run.steps=9"]
    with open_session(small_recipe(tmp_path, *keys), tmp_path / "base") as session:
        ranks, here, there = session._resources.workers, tmp_path / "here", tmp_path / "there"
        rollout = session.sample()
        meet = partial(engines.meet_inside, "sampler", "_step", there, here)
        WorkerGroup(ranks.pool, "replica").call("planting", meet)
        ranks.call("planting", partial(engines.meet_inside, "policy", "compute", here, there))
        session._resources.rollouts.buffer.fill(4, 0, 1)
        grpo.update(session, rollout)
    assert there.exists()


def test_a_checkpoint_lists_the_rows_in_flight_and_a_resume_trains_them(tmp_path):
    def interrupted(session):
        if session.step_number == 2:
            raise KeyboardInterrupt
        return grpo.train_step(session)

    keys = [*numbered(tmp_path, 8), f"reward.function={CODE}first_row_waits", STALE]
    keys += ["data.shuffle=false", "rollout.prompts_per_step=2", "checkpoint.every=1"]
    recipe = small_recipe(tmp_path / "run", *keys, "run.steps=8")
    with pytest.raises(KeyboardInterrupt), galley.Session(recipe) as session:
        session.run(interrupted, name="grpo")
    state = json.loads((tmp_path / "run/checkpoints/step-000001/state.json").read_text())
    first = {row for _, row in trained_rows(tmp_path / "run")}
    assert (state["data_position"], state["rows_in_flight"]) == (6, sorted({*range(6)} - first))
    (tmp_path / "go").touch()
    with galley.Session(recipe) as session:
        session.run(grpo.train_step, name="grpo")
    assert Counter(row for _, row in trained_rows(tmp_path / "run")) == dict.fromkeys(range(8), 8)


@full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("keys", [[], [*SPLIT, TWO]], ids=["colocated", "split"])
def test_thirty_kills_lose_and_repeat_no_row(keys, tmp_path):
    run, rows, passes, dice = tmp_path / "run", 80, 12, random.Random(0)
    keys = [*SMALL[1:4], *keys, *numbered(tmp_path, rows), f"reward.function={CODE}uneven", STALE]
    keys += [f"run.epochs={passes}", "checkpoint.every=2", f"run.dir={run}"]
    command = [sys.executable, "-m", "galley", "train", "qwen3/tiny", *keys]
    resumed_in_flight = 0
    for _ in range(30):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
            next(line for line in driver.stdout if line.startswith("step"))
            for _ in range(dice.randrange(8)):  # so that no machine finishes before the last kill
                driver.stdout.readline()
            time.sleep(0.05 * dice.random())
            driver.kill()
        assert not (run / "model").exists()
        states = sorted(run.glob("checkpoints/step-??????/state.json"))[-1:]
        resumed_in_flight += any(json.loads(s.read_text())["rows_in_flight"] for s in states)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    trained, metrics = trained_rows(run), read_journal(run / "metrics.jsonl")
    print(f"{resumed_in_flight} resumes had rows in flight")
    assert resumed_in_flight >= 10
    assert [step["step"] for step in metrics] == list(range(1, 1 + rows * passes // 4))
    assert max(step["train/max_staleness"] for step in metrics) == 2
    for row in range(rows):
        steps = [step for step, other in trained if other == row]
        assert len(steps) == 4 * passes
        # A pass is 20 steps. A row may be trained ahead of its turn, or wait through resumes.
        assert all(20 * n - 2 < step <= 20 * (n + 1) + 10 for n, step in enumerate(steps[::4]))


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        pytest.param([], "Sampler replica 0", marks=slow),
        pytest.param([VLLM], "vLLM replica 0", marks=[vllm, full]),
    ],
)
def test_a_dead_replica_is_named_and_the_run_goes_on(keys, name, tmp_path, caplog):
    def step(session):
        rollout = session.sample()
        if session.step_number == 3 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            replicas = WorkerGroup(session._resources.workers.pool, "replica")
            replicas.call("planting", partial(engines.fail_in_a_step, engines.die))
        return grpo.update(session, rollout)

    keys = [*keys, *numbered(tmp_path, 28), *SPLIT, TWO, STALE, "checkpoint.every=1"]
    recipe = small_recipe(tmp_path / "run", *keys, "run={steps: 7, max_restarts: 1}")
    with galley.Session(recipe) as session:
        session.run(step)
    assert f"{name} died during" in caplog.text
    assert Counter(row for _, row in trained_rows(tmp_path / "run")) == dict.fromkeys(range(28), 4)


@slow
def test_a_rehearsal_keeps_the_split_and_the_staleness(capsys):
    keys = [VLLM, *SPLIT, TWO, STALE, "algorithm={name: ppo, correction: dppo}"]
    rehearse(galley.load_recipe("qwen3/tiny", keys))
    summary = capsys.readouterr().out
    assert "(1 x TP1, split)" in summary
    assert "asynchronous rollout, which trained tokens of staleness up to 1" in summary


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["rollout.max_staleness=-1"], "greater than or equal to 0"),
        (["algorithm.name=sft", STALE], "sft samples nothing"),
        ([STALE, *AGENT, "agent.max_stall_seconds=5"], "never repeats exactly"),
        ([STALE, *SPLIT, TWO, "rollout.keep_stale_cache=true"], "without rollout.engine=vllm"),
        ([STALE, VLLM, "rollout.keep_stale_cache=true"], "without rollout.placement=split"),
        ([VLLM, *SPLIT, TWO, "rollout.keep_stale_cache=true"], "without rollout.max_staleness"),
        (["algorithm={correction: cispo, epochs: 2, clip: 0.1}"], "cispo, which replaces the clip"),
        (["algorithm={correction: none, importance_cap: 2}"], "with correction: none"),
        (["algorithm.importance_floor=0.1"], "without correction: icepop"),
        (["algorithm={correction: tis, dppo_threshold: 0.1}"], "without correction: dppo"),
    ],
)
def test_a_key_that_could_do_nothing_is_refused(keys, message):
    with pytest.raises(galley.InputError, match=message):
        galley.load_recipe("qwen3/tiny", keys)
