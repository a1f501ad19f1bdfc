"""timeline.jsonl: its spans are in order, and agree with the metrics that are timed separately."""

import signal
import time
from itertools import groupby

import pytest

import galley
from galley.activities import Activities, Span
from galley.algorithms import grpo
from galley.journal import read_journal
from galley.run.timeline import MERGED_GAP, tidied
from support.runs import small_recipe, train

slow, full = pytest.mark.slow, pytest.mark.full
SPLIT = ["rollout.placement=split", "cluster.devices_per_node=2"]
STALE = "rollout.max_staleness=2"
ROUNDING = 0.002


def test_an_activity_lasts_until_its_last_call_ends_and_is_divided_when_taken(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter(range(10)).__next__)
    activities = Activities()
    for change in (+1, +1, -1):
        activities.count("generate", change, time.perf_counter())
    assert activities.take() == [("generate", 0, 3)]
    activities.count("generate", -1, time.perf_counter())
    with pytest.raises(KeyError), activities.doing("sync"):
        raise KeyError
    assert activities.take() == [("generate", 3, 4), ("sync", 5, 6)]
    assert activities.take() == []


def test_only_tiny_gaps_within_one_activity_are_closed():
    spans = [("update", 150.1, 160), ("score", 100, 120), ("update", 120.1, 150)]
    spans += [("update", 170, 181), ("save", 180, 205), ("sync", 165, 165)]
    assert tidied([Span(*span) for span in spans], 100, 200) == [
        ("score", 0, 20),
        ("update", 20.1, 60),
        ("update", 70, 81),
        ("save", 81, 100),
    ]


def test_a_line_stays_small_however_many_calls_a_step_makes():
    calls = [Span("generate", n, n + 0.5) for n in range(10_000)]
    assert tidied(calls, 0, 10_000) == [("generate", 0, 9999.5)]


def seconds(line, lane, activity):
    return sum(end - start for name, start, end in line[lane] if name == activity)


def checked(result):
    """Returns the timeline of a run, after checking all that holds for any run."""
    lines = read_journal(result.run_dir / "timeline.jsonl")
    assert [line["step"] for line in lines] == [step["step"] for step in result.metrics]
    for line, metrics in zip(lines, result.metrics, strict=True):
        for lane in ("trainer", "sampler"):
            times = [0, *(at for _, *ends in line[lane] for at in ends), line["seconds"]]
            assert times == sorted(times)
        step, validation = metrics.get("time/step", 0), metrics.get("time/validation", 0)
        assert line["seconds"] + ROUNDING >= step + validation
        validating = max(seconds(line, lane, "validation") for lane in ("trainer", "sampler"))
        assert bool(validating) == bool(validation)
        if line["step"]:
            working = seconds(line, "trainer", "update") + seconds(line, "trainer", "score")
            merged = MERGED_GAP * line["seconds"] * 4
            assert 0 < working <= step - metrics.get("time/rollout", 0) + merged + ROUNDING
    return lines


@pytest.mark.parametrize(
    ("recipe", "keys"),
    [
        pytest.param("tiny", [], marks=slow),
        pytest.param("tiny", SPLIT, marks=full),
        pytest.param("tiny", ["rollout.engine=vllm"], marks=[full, pytest.mark.vllm]),
        pytest.param("tiny-ppo", ["algorithm.kl_coef=0.1"], marks=full),
        pytest.param("tiny-distill", [], marks=full),
        pytest.param("tiny-agent", [], marks=full),
    ],
)
def test_in_a_synchronous_step_the_sampler_and_the_trainer_take_turns(recipe, keys, tmp_path):
    result = train(tmp_path, *keys, "checkpoint.every=2", recipe=f"qwen3/{recipe}")
    lines = checked(result)
    assert [bool(seconds(line, "trainer", "save")) for line in lines] == [False, False, True, True]
    assert abs(lines[-1]["start"] - (tmp_path / "timeline.jsonl").stat().st_mtime) < 600
    for line, metrics in zip(lines[2:], result.metrics[2:], strict=True):
        generated = [span for span in line["sampler"] if span[0] == "generate"]
        trained = [span for span in line["trainer"] if span[0] in ("score", "update")]
        synced = next(span for span in line["sampler"] if span[0] == "sync")
        assert synced[2] <= generated[0][1] < generated[-1][2] <= trained[0][1]
        busy = metrics["time/step"] - metrics["time/sampler_idle"]
        assert busy - ROUNDING <= seconds(line, "sampler", "generate")
        assert generated[0][1] - synced[1] <= metrics["time/rollout"] <= trained[0][1] + ROUNDING


@pytest.mark.parametrize(
    ("keys", "overlaps"),
    [pytest.param([STALE], False, marks=slow), pytest.param([STALE, *SPLIT], True, marks=slow)],
)
def test_only_a_split_asynchronous_sampler_generates_during_an_update(keys, overlaps, tmp_path):
    lines = checked(train(tmp_path, *keys, "rollout.max_new_tokens=40", "run.steps=5"))
    shared = [
        min(generating[2], updating[2]) - max(generating[1], updating[1])
        for line in lines
        for generating in line["sampler"]
        for updating in line["trainer"]
        if (generating[0], updating[0]) == ("generate", "update")
    ]
    assert (max(shared) > 0) == overlaps


@pytest.mark.parametrize(
    "recipe", [pytest.param("tiny-sft", marks=slow), pytest.param("tiny-dpo", marks=full)]
)
def test_a_run_without_rollouts_has_only_a_trainer(recipe, tmp_path):
    keys = [f"run.dir={tmp_path}", "run.steps=2", "validation.rows=4"]
    lines = checked(galley.train(galley.load_recipe(f"qwen3/{recipe}", keys)))
    assert [line["sampler"] for line in lines] == [[], [], []]
    # Whether two calls of an update are joined depends on the length of the gap between them.
    activities = [name for name, _ in groupby(span[0] for span in lines[-1]["trainer"])]
    assert activities == ["update", "validation", "save"]


@slow
def test_a_stopped_step_keeps_its_line_and_a_repeated_one_gets_a_new_line(tmp_path):
    recipe = small_recipe(tmp_path, "checkpoint.every=2", "run.steps=4")

    def train_step(session):
        if session.step_number == failing_step:
            raise KeyError
        if session.step_number == stopping_step:
            signal.raise_signal(signal.SIGTERM)
        return grpo.train_step(session)

    def run():
        with galley.Session(recipe) as session:
            return session.run(train_step)

    failing_step, stopping_step = 4, 1
    with pytest.raises(galley.RunError, match="saved after step 1"):
        run()
    with pytest.raises(KeyError):
        run()
    before, failing_step = read_journal(tmp_path / "timeline.jsonl"), None
    after = checked(run())
    assert seconds(after[1], "trainer", "save")
    assert after[:3] == before[:3]
    assert after[3]["start"] > before[3]["start"]
