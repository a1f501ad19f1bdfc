"""The tutorials, run as they are printed.

A page's first `sh` block installs Galley, and is the only one that does not run. The others run
in order, in one shell. A block whose paragraph ends with "as `NAME`:" is saved under that name.
"""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest
import typer

import galley
from galley.cli import app
from galley.journal import read_journal
from support.reports import embedded

ROOT = Path(__file__).parents[2]
PAGES = ["tutorial.md", "tutorial-agent.md"]
BLOCK = re.compile(r"(?ms)(?:as\s`(?P<file>\S+)`:\n\n)?^```(?P<language>\w*)\n(?P<text>.*?)^```$")
IS_BETTER = r"(?m)^ +avg@\d+ .*B is better$"
SEPARATOR = "=== the next block ===\n"


class Block(NamedTuple):
    file: str | None
    language: str
    text: str

    @property
    def commands(self):
        """Returns the lines of a `sh` block, with continued lines joined."""
        return self.text.replace("\\\n", "").splitlines() if self.language == "sh" else []

    @property
    def script(self):
        return f"cat > {self.file} <<'END'\n{self.text}END\n" if self.file else self.text


def read_page(page):
    """Returns the block that installs Galley, and the steps after it, without quoted output."""
    blocks = [
        Block(*found.groups()) for found in BLOCK.finditer((ROOT / "docs" / page).read_text())
    ]
    install, *steps = [block for block in blocks if block.language != "text"]
    assert all(step.file or step.language == "sh" for step in steps), "a block would not be used"
    return install, steps


def follow(page, folder):
    """Runs a page from a checkout in `folder`, and returns what each step's text printed."""
    _, steps = read_page(page)
    shutil.copytree(ROOT / "examples", folder / "checkout/examples")
    script, output, errors = folder / "page.sh", folder / "output.txt", folder / "errors.txt"
    script.write_text(f"printf '{SEPARATOR}'\n".join(step.script for step in steps))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with output.open("w") as stdout, errors.open("w") as stderr:
        shell = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", script],
            cwd=folder / "checkout",
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        assert shell.wait() == 0, output.read_text() + errors.read_text()
    finally:  # A step that fails would leave the server running.
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    outputs = output.read_text().split(SEPARATOR)
    return dict(zip((step.text for step in steps), outputs, strict=True))


def output_of(words, printed):
    (output,) = [output for text, output in printed.items() if words in text]
    return output


def share_correct(evaluation):
    answers = read_journal(evaluation / "samples.jsonl")
    return sum(answer["correct"] is True for answer in answers) / len(answers)


def answers_in_report(run):
    groups = embedded((run / "report.html").read_text(), "groups-0-train")
    return [answer for group in groups for answer in group["samples"]]


@pytest.mark.parametrize("page", PAGES)
def test_the_install_step_enters_an_environment_that_hatch_defines(page):
    environments = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["envs"]
    install, _ = read_page(page)
    match [shlex.split(line, comments=True) for line in install.commands]:
        case [["pip", "install", "hatch"], ["hatch", "run", script], ["source", activate]]:
            name, _, script = script.partition(":")
            assert script in environments[name]["scripts"]
        case [["pip", "install", "hatch"], ["hatch", "env", "create"], ["source", activate]]:
            name = "default"
        case commands:
            pytest.fail(f"these are not the known ways to install: {commands}")
    assert activate == f"{environments[name]['path']}/bin/activate"


@pytest.mark.parametrize("page", PAGES)
def test_every_command_flag_and_key_parses(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands, recipes, checked = typer.main.get_command(app).commands, {}, set()
    for step in read_page(page)[1]:
        if step.file:
            Path(step.file).write_text(step.text)
        else:
            subprocess.run(["bash", "-n"], input=step.text, text=True, check=True)
        if step.language == "python":
            compile(step.text, step.file, "exec")
        for line in (line for line in step.commands if line.startswith("galley ")):
            _, name, *words = shlex.split(line, comments=True)
            commands[name].make_context(name, list(words))
            if words[0].endswith(".yaml"):
                overrides = [word for word in words if "=" in word]
                recipe = galley.load_recipe(words[0], overrides)
                recipes[recipe.run.dir] = words[0]
                checked.add(words[0])
            elif not words[0].startswith("--"):  # a run of a recipe above
                galley.load_recipe(recipes[words[0]], [word for word in words if "=" in word])
    assert checked == {path.name for path in tmp_path.glob("*.yaml")}
    assert len(checked) == 2


@pytest.mark.vllm
@pytest.mark.timeout(1200)
def test_the_tutorial_trains_a_model_that_vllm_serves(tmp_path):
    (port,) = set(
        re.findall(r"(?:--port |127.0.0.1:)(\d+)", (ROOT / "docs/tutorial.md").read_text())
    )
    socket.create_server(("127.0.0.1", int(port))).close()  # or the request would go to a stranger
    printed = follow("tutorial.md", tmp_path)

    project = tmp_path / "tickets"
    assert "uses ticket (prompt), team (answer)" in output_of("galley data", printed)
    assert share_correct(project / "evals/before") < 0.2
    assert share_correct(project / "evals/after") > 0.45  # naming one team every time gets a third
    assert re.search(IS_BETTER, output_of("--compare", printed))
    assert "Diagnosis: Most answers are cut off" in output_of("galley train", printed)
    answers = answers_in_report(project / "runs/tickets")
    assert len(answers) == 16 * 192
    assert answers[0]["reward_parts"].keys() == {"team", "one_word"}
    assert "fits h100" in output_of("galley plan", printed)

    assert re.findall("payment|delivery|account", output_of("curl", printed).lower()) == [
        "delivery"
    ]


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_agent_tutorial_teaches_the_model_to_use_the_tool(tmp_path):
    printed = follow("tutorial-agent.md", tmp_path)

    project = tmp_path / "parcels"
    assert '[[<tool_call>\n{"name": "find_parcel"' in output_of("galley data", printed)
    assert "'role': 'tool'" in output_of("samples.jsonl", printed)
    before, after = (share_correct(project / "evals" / name) for name in ("before", "after"))
    assert after > before + 0.2
    episodes = answers_in_report(project / "runs/parcels")
    calls = [call for episode in episodes for turn in episode["messages"] for call in turn["calls"]]
    assert any(call.startswith("find_parcel(") for call in calls)
    assert re.search(IS_BETTER, output_of("--compare", printed))
