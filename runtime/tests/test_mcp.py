"""Tests tools from real MCP servers, over stdio and over HTTP on loopback."""

import asyncio
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import galley
from galley.errors import InputError
from galley.journal import read_journal
from galley.ops.submit.bundle import bundle
from galley.tools.mcp import McpTools
from galley.tools.results import ToolResult
from support import agents
from support.reports import embedded

pytestmark = pytest.mark.slow
SERVER = str(Path(__file__).parent / "support" / "mcp_server.py")
COMMAND, LONG = ["python", SERVER], 120


def call(tools, tool, timeout=LONG, **arguments):
    return asyncio.run(tools.call(tool, arguments, timeout))


def wait_until(condition):
    while not condition():  # pytest's timeout ends this
        time.sleep(0.05)


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def http_server(listener):
    number = listener.fileno()
    process = subprocess.Popen([sys.executable, SERVER, str(number)], pass_fds=[number])
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        yield listener


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_calls_overlap_and_every_outcome_is_a_result(transport, listener, monkeypatch):
    monkeypatch.setenv("FOR_THE_SERVER", "é <|im_end|>")
    with ExitStack() as stack:
        place = SERVER if transport == "stdio" else stack.enter_context(http_server(listener))
        monkeypatch.setenv("PLACE", place)
        address = ["python", "${PLACE}"] if transport == "stdio" else "${PLACE}"
        tools = stack.enter_context(closing(McpTools([address], LONG)))
        names = "multiply variable pid meet refuse picture flood wait freeze die child arrivals"
        assert [schema["function"]["name"] for schema in tools.schemas] == names.split()
        first = tools.schemas[0]
        assert first["type"] == "function"
        assert first["function"]["description"] == "Multiplies two numbers."
        assert first["function"]["parameters"]["required"] == ["a", "b"]
        pid = call(tools, "pid")
        assert call(tools, "multiply", a=123, b=456) == ToolResult("56088")
        assert call(tools, "variable", name="FOR_THE_SERVER") == ToolResult("é <|im_end|>")
        assert call(tools, "picture").text == "a cat\n[image left out: only text can be shown]"
        assert call(tools, "flood").text == "x" * 3_000_000
        for result, words in [
            (call(tools, "refuse"), "not today"),
            (call(tools, "multiply", a="many"), "integer"),
            (call(tools, "divide"), "divide not found"),
            (call(tools, "wait", timeout=0.1), "within 0.1 seconds"),
            (call(tools, "variable", name="\ud800"), "cannot be sent"),
        ]:
            assert result.is_error
            assert result.text.startswith("{'error': ")
            assert words in result.text

        async def meet():
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(tools.call("wait", {}, LONG), 0.1)
            calls = [tools.call("meet", {"count": 120}, LONG) for _ in range(120)]
            return await asyncio.gather(*calls)

        assert set(asyncio.run(meet())) == {ToolResult("met")}
        assert call(tools, "pid") == pid
    assert call(tools, "pid").is_error


def test_a_server_that_dies_or_freezes_is_started_again(monkeypatch, tmp_path):
    monkeypatch.setattr("galley.tools.mcp_server.PING_SECONDS", 0.2)
    with closing(McpTools([COMMAND], LONG)) as tools:
        pids = [call(tools, "pid").text, call(tools, "child").text]

        async def die():
            return await asyncio.gather(tools.call("wait", {}, LONG), tools.call("die", {}, LONG))

        assert set(asyncio.run(die())) == {
            ToolResult.error("The tool's server failed: Connection closed.")
        }
        pids.append(call(tools, "pid").text)

        # No call is lost to a server that died between calls.
        os.kill(int(pids[-1]), signal.SIGKILL)
        wait_until(tools._servers[0]._connection.has_ended)
        pids.append(call(tools, "pid").text)

        with ThreadPoolExecutor() as threads:
            frozen = threads.submit(call, tools, "freeze", mark=str(tmp_path / "frozen"))
            wait_until((tmp_path / "frozen").exists)
            assert "within 0.1 seconds" in call(tools, "pid", timeout=0.1).text
            pids += [call(tools, "pid").text, call(tools, "child").text]
            assert "Connection closed" in frozen.result().text
    assert len(set(pids)) == 6
    wait_until(lambda: all(has_ended(int(pid)) for pid in pids))


def test_a_server_that_is_only_busy_is_not_started_again(monkeypatch):
    async def too_late(connection):
        """Stands for a ping that times out, while an earlier call is answered."""
        await (await connection.client()).call_tool("meet", {"count": 2})
        await asyncio.wrap_future(earlier)
        return False

    monkeypatch.setattr("galley.tools.mcp_server._Connection.answers", too_late)
    with closing(McpTools([COMMAND], LONG)) as tools, ThreadPoolExecutor() as threads:
        pid = call(tools, "pid")
        earlier = threads.submit(call, tools, "meet", count=2)
        wait_until(lambda: call(tools, "arrivals").text == "1")
        assert call(tools, "wait", timeout=0.1).is_error
        assert call(tools, "pid") == pid


def test_an_http_server_that_comes_back_is_used_again(listener):
    with http_server(listener) as url:
        tools = McpTools([url], LONG)
        assert "server failed" in call(tools, "die").text
    with http_server(listener), closing(tools):
        assert call(tools, "multiply", a=2, b=3) == ToolResult("6")


def test_a_servers_tools_train_and_the_run_resumes_when_moved_or_submitted(
    tmp_path, monkeypatch, capsys
):
    home = tmp_path / "home"
    both = agents.call("multiply", a=123, b=456) + agents.call("refuse")
    agents.rigged_model(home / "model", both, agents.call("refuse"), "I know it.")
    shutil.copy(SERVER, home / "server.py")
    (home / "score.py").write_text(
        "def used(response, row, messages): return float('56088' in str(messages))\n"
    )
    keys = ["agent.mcp_servers=[[python, server.py]]", "agent.max_turns=3", "checkpoint.every=1"]
    keys += ["reward.function=score.py:used", "logging.samples=24"]
    keys += ["rollout.samples_per_prompt=12"]
    monkeypatch.chdir(home)
    result = galley.train(agents.agent_recipe("model", "run", *keys))

    samples, steps = agents.read_samples(result), read_journal(home / "run/metrics.jsonl")
    assert [step["step"] for step in steps] == [1, 2]
    for step in steps:
        lines = [line for line in samples if line["step"] == step["step"]]
        replies = [m for line in lines for m in line["messages"] if m["role"] == "tool"]
        assert {m["content"] for m in replies if m["name"] == "multiply"} == {"56088"}
        assert step["train/tool_calls"] == len(replies) / 24
        assert (
            step["train/tool_errors"] == sum("not today" in m["content"] for m in replies) / 24 > 0
        )
        assert step["train/grad_norm"] > 0
    runs = [run for line in samples for sequence in line["sequences"] for run in sequence]
    assert {run["trained"] for run in runs if "56088" in run["text"]} == {False}
    assert any("Multiplies two numbers." in run["text"] for run in runs)
    (group, *_) = embedded((home / "run/report.html").read_text(), "groups-0-train")
    assert group["samples"][0]["sequences"] in [line["sequences"] for line in samples]

    monkeypatch.chdir(tmp_path)
    moved = home.rename(tmp_path / "moved")
    recipe = galley.load_recipe(moved / "run/recipe.yaml", ["run.steps=3"])
    assert recipe.agent.mcp_servers == [["python", str(moved / "server.py")]]
    (moved / "server.py").write_text(Path(SERVER).read_text() + "# edited\n")
    for name, text in bundle(recipe, tmp_path).files.items():
        (file := tmp_path / "job" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    (moved / "server.py").unlink()
    galley.train(galley.load_recipe(tmp_path / "job/recipe.yaml", ["cluster.launcher=local"]))
    *earlier, last = read_journal(moved / "run/metrics.jsonl")
    assert (earlier, last["step"]) == (steps, 3)
    assert last["train/reward"] > 0
    assert re.findall(r"(\S+)\s+has\s+changed", capsys.readouterr().out) == ["server.py"]


DRIVER = """
import asyncio, signal, sys
from galley.tools.mcp import McpTools
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda *_: None)
tools = McpTools([["python", sys.argv[1]]], 120)
for name in sys.stdin:
    arguments = {"mark": sys.argv[2]} if "freeze" in name else {}
    print(asyncio.run(tools.call(name.strip(), arguments, 120)).text, flush=True)
"""


def test_a_server_outlasts_signals_to_the_drivers_group_but_not_the_driver(tmp_path):
    mark = tmp_path / "frozen"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", DRIVER, SERVER, mark]
    with subprocess.Popen(command, start_new_session=True, **pipes) as driver:

        def ask(name):
            print(name, file=driver.stdin, flush=True)
            return int(driver.stdout.readline())

        pids = [ask("pid"), ask("child")]
        os.killpg(driver.pid, signal.SIGINT)
        os.killpg(driver.pid, signal.SIGTERM)
        assert ask("pid") == pids[0]
        print("freeze", file=driver.stdin, flush=True)
        wait_until(mark.exists)
        driver.kill()
    wait_until(lambda: all(map(has_ended, pids)))


@pytest.mark.parametrize(
    ("command", "timeout", "words"),
    [
        (["no-such-program"], LONG, "'no-such-program' did not .* there is no program"),
        (["python", "-c", "pass"], LONG, "'python -c pass' did not .* Connection closed"),
        (["sleep", "600"], 0.5, "'sleep 600' did not .* within 0.5 seconds"),
    ],
)
def test_a_server_that_does_not_start_is_named_and_the_others_are_ended(command, timeout, words):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(InputError, match=words):
        McpTools([command, ["python", "-c", "import sys; sys.stdin.read()"]], timeout)
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize(
    ("address", "words"),
    [("python server.py", "not an HTTP URL"), (["python", "${NOT_SET}"], "NOT_SET.* Set that")],
)
def test_a_bad_address_is_refused(address, words):
    with pytest.raises(InputError, match=words):
        McpTools([address], LONG)


def test_an_error_shows_no_credentials_of_a_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unused.getsockname()[1]}/mcp"
        with pytest.raises(InputError, match=f"'http://{place}' did not .* connect") as caught:
            McpTools([f"http://me:hush@{place}?key=hush"], LONG)
    assert "hush" not in str(caught.value)
