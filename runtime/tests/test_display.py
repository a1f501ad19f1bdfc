"""What the terminal shows of a step, of a validation and of a finished run."""

import json
import math

import pytest

from galley.journal import append_to_journal
from galley.run import summary_sample
from galley.run.display import Display
from galley.run.progress_lines import result_lines, step_line, validation_lines
from galley.run.summary_sample import example_lines

STEP = {
    "train/reward": 0.6314,
    "train/loss": 0.25,
    "train/response_tokens": 1233.7,
    "train/truncated": 0.125,
    "time/step": 45.23,
}


def estimate(name, value, low, high):
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def test_the_step_line_has_length_truncation_and_time_left():
    assert step_line(120, 1000, STEP, 4980) == (
        "step 120/1000  reward 0.631  length 1234  cut off 12%  45.2 s/step  1h23m left"
    )
    offline = {"train/loss": 0.25, "time/step": 2.0}
    assert step_line(1, 33, offline, 64) == "step 1/33  loss 0.250  2.0 s/step  1m04s left"


def test_the_step_line_of_a_long_run_still_fits():
    long = STEP | {"train/response_tokens": 16000, "time/step": 450.0}
    assert len(step_line(100, 2000, long, 855_000)) <= 80
    assert step_line(100, 2000, long, 855_000).endswith("450 s/step  9d21h left")
    assert len(step_line(100, 2000, long | {"train/teacher_kl": 0.5}, 855_000)) <= 100


@pytest.mark.parametrize("columns", [80, 100])
def test_the_bar_leaves_the_whole_step_line_its_room(columns, monkeypatch, capsys):
    for name, value in {"COLUMNS": columns, "TTY_COMPATIBLE": 1, "TERM": "xterm"}.items():
        monkeypatch.setenv(name, str(value))
    with Display() as display:
        display.show_step(120, 1000, STEP)
    assert step_line(120, 1000, STEP, 45.23 * 880) in capsys.readouterr().out


def test_each_named_set_has_its_interval_and_its_largest_pass_at_k():
    metrics = {
        **estimate("val/accuracy", 0.5, 0.4, 0.6),
        **estimate("val/aime/accuracy", 0.25, 0.125, 0.431),
        **estimate("val/aime/pass@4", 0.4, 0.2, 0.6),
        **estimate("val/aime/pass@16", 0.6, 0.42, 0.75),
        "val/reward": 0.5,
        "val/reward/accuracy": 0.1,
        "val/aime/reward/accuracy": 0.1,
        "val/essays/accuracy": math.nan,
        "val/essays/reward": 0.75,
    }
    assert list(validation_lines(metrics)) == [
        "held-out accuracy 50.0% [40.0, 60.0]",
        "aime accuracy 25.0% [12.5, 43.1]  pass@16 60.0% [42.0, 75.0]",
        "essays reward 0.750",
    ]
    assert list(validation_lines(STEP)) == []


def test_the_summary_compares_the_first_validation_with_the_last():
    first = {"step": 0, "time/validation": 1.0, "val/accuracy": 0.0, "val/aime/accuracy": 0.0}
    last = first | {"step": 2} | estimate("val/aime/accuracy", 0.5, 0.3, 0.7) | STEP
    assert list(result_lines([first, {"step": 1, "train/reward": 0.0}, last])) == [
        "aime accuracy: 0.0% (step 0) -> 50.0% [30.0, 70.0] (step 2)",
        "Training reward: 0.000 (step 1) -> 0.631 (step 2)",
    ]
    assert list(result_lines([{"step": 1, "train/grad_norm": 0.0}])) == [
        "No step had a gradient, so the model has learnt nothing."
    ]


def test_a_held_out_reward_starts_at_step_0_although_it_repeated_the_accuracy_there():
    first = {"step": 0, "time/validation": 1.0, "val/accuracy": 0.0, "val/reward": 0.0}
    lines = list(result_lines([first, first | {"step": 2, "val/reward": 0.5}]))
    assert lines[1] == "Held-out reward: 0.000 (step 0) -> 0.500 (step 2)"


def group(step, split, row, **fields):
    line = {"step": step, "split": split, "prompt": "Roll.", "reward": 1.0, **fields}
    return [line | {"row": row, "response": f"{split} {row} #{n}"} for n in range(2)]


def test_the_summary_follows_one_prompt_without_reading_the_steps_between(tmp_path, monkeypatch):
    lines = [*group(0, "val", 7), *group(0, "val", 8)]
    lines += [line for step in range(1, 501) for line in group(step, "train", 7)]
    lines += [*group(500, "val", 7, reward=math.nan), *group(500, "val", 8)]
    append_to_journal(file := tmp_path / "samples.jsonl", lines)
    read, loads = [], json.loads
    monkeypatch.setattr(summary_sample.json, "loads", lambda text: read.append(text) or loads(text))
    assert list(example_lines(file)) == [
        "Sample prompt: 'Roll.'",
        "  step 0, reward 1: 'val 7 #0'",
        "  step 500: 'val 7 #0'",
    ]
    assert len(read) < 12


def test_the_summary_reads_a_run_that_an_earlier_release_began(tmp_path):
    old = {"step": 0, "split": "val", "prompt": "Roll.", "response": "\x1b[2J", "reward": 0.0}
    later = [*group(3, "val", 0), *group(3, "val", 1, prompt="Toss.")]
    append_to_journal(file := tmp_path / "samples.jsonl", [old, *later])
    with file.open("a") as opened:
        opened.write('{"step": 4, "spl')
    assert list(example_lines(file))[1:] == [
        r"  step 0, reward 0: '\x1b[2J'",
        "  step 3, reward 1: 'val 0 #0'",
    ]
