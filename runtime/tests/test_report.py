import html
import json
import os
import re
import shutil
import subprocess

import pytest

from galley.ops.report.history import read_histories
from galley.ops.report.page import render_page
from support.runs import cli, train, write_jsonl

HOSTILE = (
    "</div><script>document.title = 'run'</script><img src=x onerror=\"document.title='run'\">"
)


@pytest.fixture
def runs(tmp_path):
    for name, rewards in (("gpu", [0.0, 0.5, 1.0]), ("npu", [0.0, float("nan"), 0.5])):
        (tmp_path / name).mkdir()
        times = {"time/step": 5.0, "time/rollout": 3.0, "time/sync": 1.0}
        steps = [{"step": n, "train/reward": r, **times} for n, r in enumerate(rewards, 1)]
        write_jsonl(tmp_path / name / "metrics.jsonl", steps)
        answer = {"prompt": "q", "response": HOSTILE, "reward": 1, "stop_reason": "stop"}
        write_jsonl(tmp_path / name / "samples.jsonl", [{"step": 1, "split": "val", **answer}])
    return tmp_path


def test_runs_are_overlaid_on_one_scale_and_answers_are_escaped(runs):
    assert cli("report", "gpu", "npu", cwd=runs).returncode == 0
    page = (runs / "report.html").read_text()
    gpu, npu = (points.split() for points in re.findall(r'points="(.*?)"', page)[:2])
    assert (len(gpu), len(npu), gpu[0]) == (3, 2, npu[0])
    assert npu[1].split(",") == [gpu[2].split(",")[0], gpu[1].split(",")[1]]
    assert re.findall(r"<td>(\d\.\d\d)</td>", page)[:4] == ["1.00", "2.00", "2.00", "0.00"]
    assert not re.search("<script|<img|https?:", page)


def test_an_episode_is_shown_as_its_conversation_with_the_trained_tokens_marked(runs):
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": HOSTILE}}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "é"}]},
        {"role": "assistant", "content": None, "reasoning_content": HOSTILE, "tool_calls": [call]},
        {"role": "tool", "name": HOSTILE, "content": "<mark>seen</mark>"},
        {"role": "assistant", "content": "done", "tool_calls": None},
    ]
    texts = ["q", HOSTILE, "\n<mark>seen</mark>", "\ndone"]
    sequence = [{"text": text, "trained": n % 2 == 1} for n, text in enumerate(texts)]
    line = {
        "step": 1,
        "split": "val",
        "prompt": "asked",
        "response": "done",
        "reward": 1,
        "stop_reason": "stop",
    }
    episodes = [(messages, [sequence]), ([], [sequence[:2], sequence[2:]]), (messages[:1], [])]
    lines = [line | {"messages": m, "sequences": s} for m, s in episodes]
    write_jsonl(runs / "npu" / "samples.jsonl", lines)
    counts = ["train/turns", "train/tool_calls", "train/tool_errors"]
    write_jsonl(runs / "npu" / "metrics.jsonl", [{"step": 1, **dict.fromkeys(counts, 2)}])

    page = render_page(read_histories([runs / "gpu", runs / "npu"]))
    assert not re.search("<script|<img", page)
    assert all(name in page.partition("<details>")[0] for name in counts)
    answers, episodes = page.split("<h2>Answers of gpu</h2>")[1].split("<h2>Episodes of npu</h2>")
    assert "<mark>" not in answers

    def found(pattern, text):
        return [html.unescape(match) for match in re.findall(pattern, text, re.DOTALL)]

    whole, without_messages, _ = episodes.split("<tr>")[2:]
    roles = ["user", "assistant", f"tool: {HOSTILE}", "assistant", "prompt of sequence 1"]
    assert found('"role">(.*?)</', whole) == roles
    assert found('"text[^>]*>(.*?)</div>', whole)[:6] == [
        '[{"type": "text", "text": "é"}]',
        HOSTILE,
        f"→ look({json.dumps({'at': HOSTILE})})",
        "<mark>seen</mark>",
        "done",
        "q",
    ]
    assert "asked" in without_messages
    for row in (whole, without_messages):
        assert found("<mark>(.*?)</mark>", row) == texts[1::2]


def test_a_picture_and_a_wrong_folder(runs):
    assert cli("report", "gpu", "npu", "--out=curves.png", cwd=runs).returncode == 0
    assert (runs / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "has no metrics.jsonl" in cli("report", "tpu", cwd=runs).stderr


def test_a_run_leaves_its_report(tmp_path):
    assert (
        "train/gen_kl_error" in (train(tmp_path, "run.steps=1").run_dir / "report.html").read_text()
    )


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_the_report_and_runs_nothing_of_an_answer(runs):
    cli("report", "gpu", "npu", cwd=runs)
    quiet = "background-networking component-update sync gpu quic"
    command = ["chromium", "--headless", "--no-first-run", f"--user-data-dir={runs / 'profile'}"]
    command += [f"--disable-{feature}" for feature in quiet.split()]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    page = subprocess.check_output(
        [*command, "--dump-dom", (runs / "report.html").as_uri()], text=True
    )
    assert "<title>Galley: gpu, npu</title>" in page
    assert page.count("</polyline>") == 8
    assert "&lt;script&gt;" in page
