"""Rewards that hang, crash, print or start processes, and the workers that contain them."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from galley import InputError
from galley.rewards.scorer import Completion
from support.ray_cluster import wait_for
from support.runs import SMALL
from support.scoring import own, prompts_of, score, score_groups, started, totals

ENDS_ITS_FORK = """
def score(response, row):
    began = multiprocessing.Event()
    check = multiprocessing.Process(target=lambda: (began.set(), time.sleep(600)))
    check.start()
    began.wait()
    check.terminate()
    check.join()
    return check.exitcode
"""


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_stuck_raising_or_crashing_call_costs_only_its_own_answer():
    texts = ["a", "spin", "bb", "", "crash", "exit", "cccc"]
    results = score(texts, function=own("misbehaves"), timeout_seconds=1.0, max_failure_rate=1.0)
    assert totals(results) == [1, None, 0.5, None, None, None, 0.25]
    assert [result.timed_out for result in results] == [text == "spin" for text in texts]
    assert "ended its process" in results[4].failure


def test_a_slow_call_holds_up_no_other(tmp_path):
    texts, row = ["slow", *"abcdefg", "last"], {"file": str(tmp_path / "mark")}
    results = score(texts, row, function=own("waits_for_the_others"), workers=None)
    assert totals(results) == [1] * len(texts)


def test_async_calls_run_together_and_one_that_hangs_is_stopped():
    results = score(["a", "hang", "b"], function=own("judge"), timeout_seconds=1.0)
    assert totals(results) == [1, None, 1]
    assert results[1].timed_out


@pytest.mark.parametrize(
    ("wait", "limit", "expected"),
    [
        ("while 'last' not in seen: await asyncio.sleep(0.01)", 20.0, 1),
        (
            "while response == 'slow':\n        with suppress(BaseException): await hang()",
            0.5,
            None,
        ),
    ],
)
def test_an_async_call_that_outlasts_the_others_holds_up_none(wait, limit, expected, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import asyncio\nfrom contextlib import suppress\n"
        "seen, hang = set(), asyncio.Event().wait\n"
        "async def score(response, row):\n"
        "    seen.add(response)\n"
        "    if response != 'slow': return await asyncio.sleep(0.01, 1)\n"
        f"    {wait}\n"
        "    return 1\n"
    )
    texts = ["slow", *["a"] * 70, "last"]
    results = score(texts, function=f"{tmp_path}/mine.py:score", timeout_seconds=limit)
    assert totals(results) == [expected, *[1] * 71]


def test_a_plain_function_that_returns_an_awaitable_runs_together_too():
    assert totals(score(["first", "a", "b", "c"], function=own("wraps_judge"))) == [1] * 4


@pytest.mark.parametrize(
    ("culprit", "limit", "expected"),
    [
        ("crash", 30.0, None),
        ("blocks at once", 30.0, 1),
        pytest.param("blocks", 1.0, None, marks=pytest.mark.slow),
        pytest.param("blocks for a while", 1.0, None, marks=pytest.mark.full),
    ],
)
def test_an_async_call_that_blocks_or_crashes_its_loop_fails_no_other(culprit, limit, expected):
    results = score(["a", culprit, "b"], function=own("blocks"), timeout_seconds=limit)
    assert totals(results) == [1, expected, 1]


def test_a_reward_may_run_its_own_loop_or_processes_which_end_with_it(tmp_path):
    row, texts = {"file": str(tmp_path / "pid")}, ["own loop", "own process", "child"]
    results = score(texts, row, function=own("misbehaves"), timeout_seconds=1.0)
    assert totals(results) == [7, 5, None]
    wait_for(lambda: is_gone(int((tmp_path / "pid").read_text())), 30)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (ENDS_ITS_FORK, [-signal.SIGTERM] * 2),
        ("def score(response, row):\n    sys.stdout.close()\n    return 1", [1, 1]),
        ("def score(completions):\n    return (1 / len(c) for c in completions)", [1, None]),
    ],
)
def test_a_reward_may_end_its_fork_close_its_output_or_raise_late(source, expected, tmp_path):
    (tmp_path / "mine.py").write_text(f"import multiprocessing, sys, time\n{source}")
    results = score(["a", ""], function=f"{tmp_path}/mine.py:score", timeout_seconds=10.0)
    assert totals(results) == expected


def test_threads_that_are_stuck_keep_no_later_call_waiting(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import asyncio, time\n"
        "async def score(response, row):\n"
        "    return await asyncio.to_thread(time.sleep, float(response)) or 1\n"
    )
    keys = {"timeout_seconds": 0.5, "max_failure_rate": 1.0}
    results = score(["600"] * 32 + ["0"] * 2, function=f"{tmp_path}/mine.py:score", **keys)
    assert totals(results) == [None] * 32 + [1, 1]


def test_a_worker_that_is_killed_while_idle_is_replaced():
    ask = [Completion(*prompts_of([{}]), "pid")]
    with started(function=own("misbehaves")) as scorer:
        first = int(score_groups(scorer, ask)[0].total)
        os.kill(first, signal.SIGKILL)
        wait_for(lambda: not psutil.pid_exists(first), 30)
        assert totals(score_groups(scorer, ask)) not in ([None], [first])


def test_what_a_reward_prints_reaches_a_file_even_if_it_then_crashes(capfd, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    score(["a", "crash", "b"], function=own("prints"))
    assert capfd.readouterr().out.splitlines() == ["seen a", "seen crash", "seen b"]


def test_a_users_file_that_is_named_like_one_of_pythons_breaks_no_worker(tmp_path, monkeypatch):
    (tmp_path / "signal.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    assert totals(score(["a"], function=own("constant"))) == [0.35]


def test_a_file_that_ends_its_process_as_it_loads_is_refused(tmp_path):
    (tmp_path / "mine.py").write_text("import os\nos._exit(1)")
    with pytest.raises(InputError, match="ended its process while loading"):
        score([], function=f"{tmp_path}/mine.py:score")


def test_a_file_that_trains_as_it_is_imported_is_told_of_the_guard(tmp_path):
    keys = [*SMALL, f"run.dir={tmp_path / 'run'}"]
    (tmp_path / "mine.py").write_text(
        f"import galley\nscore = galley.rewards.hashed\n"
        f"galley.train(galley.load_recipe('qwen3/tiny', {keys}))"
    )
    with pytest.raises(InputError, match=r'mine\.py .*if __name__ == "__main__"'):
        score([], function=f"{tmp_path}/mine.py:score")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_script_runs_once_and_its_stuck_worker_ends_when_it_is_killed(tmp_path):
    pid, script = tmp_path / "pid", tmp_path / "script.py"
    script.write_text(
        "from support.scoring import score_groups, own, score\nprint('started', flush=True)\n"
        f"score(['crash', 'spin'], {{'file': '{pid}'}}, function=own('misbehaves'), "
        "timeout_seconds=600.0)"
    )
    paths = [str(Path(__file__).parent), *sys.path]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with subprocess.Popen(
        [sys.executable, script], env=variables, stdout=subprocess.PIPE
    ) as driver:
        try:
            wait_for(lambda: pid.exists() and pid.read_text())
            everyone = psutil.Process(driver.pid).children(recursive=True)
        finally:
            driver.kill()
        wait_for(lambda: all(is_gone(process.pid) for process in everyone), 30)
        assert driver.stdout.read() == b"started\n"
