"""Tests tools from real MCP servers, over stdio and over HTTP on loopback."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from galley.errors import InputError
from galley.tools.mcp import McpTools
from galley.tools.results import ToolResult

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
def test_calls_overlap_and_every_outcome_is_a_result(transport, listener, monkeypatch, request):
    monkeypatch.setenv("FOR_THE_SERVER", "é <|im_end|>")
    address = COMMAND
    if transport == "http":
        address = (serving := http_server(listener)).__enter__()
        request.addfinalizer(lambda: serving.__exit__(None, None, None))
    with closing(McpTools([address], LONG)) as tools:
        names = "multiply variable pid meet refuse picture flood wait freeze die child"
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

        assert call(tools, "freeze", timeout=1, mark=str(tmp_path / "frozen")).is_error
        wait_until((tmp_path / "frozen").exists)
        pids += [call(tools, "pid").text, call(tools, "child").text]
    assert len(set(pids)) == 6
    wait_until(lambda: all(has_ended(int(pid)) for pid in pids))


def test_an_http_server_that_comes_back_is_used_again(listener):
    with http_server(listener) as url:
        tools = McpTools([url], LONG)
        assert "server failed" in call(tools, "die").text
    with http_server(listener), closing(tools):
        assert call(tools, "multiply", a=2, b=3) == ToolResult("6")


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


def test_an_error_shows_no_credentials_of_a_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unused.getsockname()[1]}/mcp"
        with pytest.raises(InputError, match=f"'http://{place}' did not .* connect") as caught:
            McpTools([f"http://me:hush@{place}?key=hush"], LONG)
    assert "hush" not in str(caught.value)
