"""The endpoint of `agent.function`, through the real clients, over a sampler with set replies."""

import asyncio
import copy
import json
import logging
import runpy
import socket
import threading
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import numpy as np
import openai
import pytest

from galley.cluster.event_loop import EventLoop
from galley.errors import InputError
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.rollout.endpoint import server
from galley.rollout.episode_sampler import EpisodeSampler, Limits
from galley.sampler.base import SamplingParams, Trajectory

WAIT = 60
QUESTION = [{"role": "user", "content": "Add."}]
PARAMETERS = {"type": "object", "properties": {"b": {"type": "integer"}, "a": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]
# No template would write these calls with this spacing.
JSON_CALL = '<tool_call>\n{"name":"add","arguments":{"b":2,"a":"é"}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function=add>\n<parameter=b>\n 2\n</parameter>\n"
    "<parameter=a>\né\n</parameter>\n</function>\n</tool_call>"
)
TWO_CALLS = {
    "qwen3": f"<think>\nHm.\n</think>\n\n{JSON_CALL}\n{JSON_CALL}",
    "qwen3.8": f"Hm.\n</think>\n\n{XML_CALL}\n{XML_CALL}",
}


class Script:
    """Replies with the given texts, a character at a time. None waits, and an error is raised."""

    def __init__(self, tokenizer, replies):
        self.tokenizer, self.replies, self.params = tokenizer, list(replies), []
        self.waiting, self.cancelled = threading.Event(), threading.Event()

    async def sample(self, prompt, params, **_):
        self.params.append(params)
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        if reply is None:
            self.waiting.set()
            try:
                await asyncio.Future()
            finally:
                self.cancelled.set()
        # "call" has a token of its own, so this split is not the tokenizer's.
        pieces = reply.replace(" call", " c\0all").split("\0")
        whole = [
            token for piece in (*pieces, "<|im_end|>") for token in self.tokenizer.encode(piece)
        ]
        tokens = whole[: params.max_new_tokens]
        return Trajectory(
            prompt=prompt,
            response=np.array(tokens),
            loss_mask=np.ones(len(tokens), bool),
            log_probs=-np.arange(len(tokens), dtype=np.float32) / 8,
            stop_reason="stop" if tokens == whole else "length",
            policy_versions=np.zeros(len(tokens), np.int64),
        )


class Served:
    """One episode on an endpoint, with a client for it."""

    def __init__(self, run, endpoint, chat, replies, arguments, turns):
        tokenizer = ChatTokenizer(SourceModel(chat.folder), {})
        self.reference, self.script = chat.reference, Script(tokenizer, replies)
        limits = Limits(turns, 4000, 5000, WAIT, len(chat.reference))
        params = SamplingParams(400, tokenizer.stop_ids, temperature=0.7)
        self.sampler = EpisodeSampler(self.script, tokenizer, limits, params, 0, 0)
        self._run, self._stack = run, ExitStack()
        self.url = run(self._stack.enter_context, endpoint.serve(self.sampler, arguments))
        self.client = openai.OpenAI(base_url=self.url, api_key="any", timeout=WAIT)

    def ask(self, messages=QUESTION, **fields):
        return self.client.chat.completions.create(model="any", messages=messages, **fields)

    def post(self, body, route="v1/chat/completions"):
        content = body if isinstance(body, bytes) else json.dumps(body)
        return httpx.post(
            self.url.removesuffix("v1") + route, content=content, timeout=WAIT, verify=False
        )

    def prompt(self):
        return self.reference.decode(self.sampler.turns[-1].trajectory.prompt)

    def end(self):
        self._run(self._stack.close)


@pytest.fixture
def run():
    """Calls a function on an event loop in another thread."""
    loop = EventLoop()

    async def call(function, *arguments):
        result = function(*arguments)
        return await result if asyncio.iscoroutine(result) else result

    yield lambda *arguments: loop.start([call(*arguments)])[0].result(WAIT)
    loop.close()


@pytest.fixture
def serve(run, under):
    endpoints, episodes = {}, []

    def serve(*replies, template="qwen3", arguments=None, turns=16, host="127.0.0.1"):
        if host not in endpoints:
            endpoints[host] = server.Endpoint(host, "org/model")
            run(endpoints[host].start)
        chat = under(template)
        episodes.append(Served(run, endpoints[host], chat, replies, arguments or {}, turns))
        return episodes[-1]

    yield serve
    for episode in episodes:
        episode.end()
        episode.client.close()
    for endpoint in endpoints.values():
        run(endpoint.close)


def streamed(episode, messages, **fields):
    """Returns the completion that the client puts together from the chunks."""
    fields |= {"model": "any", "messages": messages, "stream_options": {"include_usage": True}}
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in episode.client.chat.completions.create(stream=True, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.mark.parametrize("ask", [Served.ask, streamed])
@pytest.mark.parametrize("template", TWO_CALLS)
def test_a_returned_message_continues_the_sampled_tokens(template, ask, serve):
    first = TWO_CALLS[template].replace("Hm.", "I call.")
    episode = serve(first, "Done.", template=template)
    completion = ask(episode, QUESTION, tools=TOOLS)
    (choice,), trajectory = completion.choices, episode.sampler.turns[0].trajectory
    expected = episode.reference.apply_chat_template(
        QUESTION, tools=TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert episode.prompt() == expected
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert choice.message.reasoning_content == choice.message.reasoning == "I call."
    assert completion.usage.prompt_tokens == len(trajectory.prompt)
    assert completion.usage.total_tokens == len(trajectory.prompt) + len(trajectory.response)
    one, two = choice.message.tool_calls
    assert (one.function.name, json.loads(one.function.arguments)) == ("add", {"b": 2, "a": "é"})

    results = [
        {"role": "tool", "tool_call_id": two.id, "content": [{"type": "text", "text": "second"}]},
        {"role": "tool", "tool_call_id": one.id, "content": "first"},
    ]
    ask(episode, [*QUESTION, choice.message, *results], tools=TOOLS)
    assert episode.prompt().startswith(f"{expected}{first}<|im_end|>")
    assert episode.prompt().index("\nfirst\n") < episode.prompt().index("\nsecond\n")
    (sequence,) = episode.sampler.sequences.samples()
    assert sequence.response[: len(trajectory.response)].tolist() == trajectory.response.tolist()


@pytest.mark.slow
def test_the_example_of_openai_agents_keeps_thinking_in_one_sequence(serve):
    example = Path(__file__).parents[2] / "examples/agents/openai_agents.py"
    calls = TWO_CALLS["qwen3"].replace(
        '"add","arguments":{"b":2,"a":"é"}', '"roll_die","arguments":{}'
    )
    episode = serve(calls.replace("\n\n", "\n\nI call.\n"), "4", "5")
    asyncio.run(runpy.run_path(str(example))["play"]({"prompt": "Roll."}, episode.url))
    assert [len(turn.parsed.calls) for turn in episode.sampler.turns] == [2, 0, 0]
    assert len(episode.sampler.sequences.samples()) == 2  # the player's and the checker's


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_messages_reach_the_template_in_its_own_form(field, serve):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"b": 2}'}}
    parts = [{"type": "text", "text": "Add"}, {"type": "text", "text": "."}]
    result = {"role": "tool", "tool_call_id": "1", "content": "3"}
    episode = serve("Done.", template="qwen3.8")
    episode.ask(
        [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": parts},
            {"role": "assistant", "content": None, field: "Hm.", "tool_calls": [call]},
            result,
        ]
    )
    calls = [{"function": {"name": "add", "arguments": {"b": 2}}}]
    answer = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls}
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION, answer, result]
    assert episode.prompt() == episode.reference.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )


def test_call_ids_differ_within_an_episode_and_repeat_in_another(serve):
    def ids(episode):
        replies = [episode.ask(tools=TOOLS).choices[0].message for _ in range(2)]
        return [call.id for reply in replies for call in reply.tool_calls]

    first, second = (ids(serve(*[TWO_CALLS["qwen3"]] * 2)) for _ in range(2))
    assert first == second
    assert len(set(first)) == 4


@pytest.mark.parametrize("ask", [Served.ask, streamed])
@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_limits_stops_choices_and_log_probabilities_are_honoured(limit, ask, serve):
    episode = serve("ab!", "123456789")
    completion = ask(episode, QUESTION, n=2, stop="!", logprobs=True, **{limit: 5})
    replies = [(c.index, c.message.content, c.finish_reason) for c in completion.choices]
    assert replies == [(0, "ab", "stop"), (1, "12345", "length")]
    entries = [(entry.token, entry.logprob) for entry in completion.choices[0].logprobs.content]
    assert entries == [("a", 0), ("b", -1 / 8), ("!", -2 / 8), ("<|im_end|>", -3 / 8)]
    assert [params.stop for params in episode.script.params] == [("!",), ("!",)]
    assert completion.usage.completion_tokens == 9
    assert len(episode.sampler.sequences.samples()) == 2


def test_tool_choice_none_shows_no_tools_and_returns_no_calls(serve):
    episode = serve(JSON_CALL, arguments={"tools": TOOLS})
    (choice,) = episode.ask(tools=TOOLS, tool_choice="none").choices
    assert "add" not in episode.prompt()
    assert (choice.message.content, choice.message.tool_calls) == (JSON_CALL, None)
    assert choice.finish_reason == "stop"


def test_a_request_overrides_the_rows_template_arguments_and_nothing_else(serve, caplog):
    episode = serve("a", "b", arguments={"enable_thinking": False})
    episode.ask()
    assert episode.prompt().endswith("</think>\n\n")
    given = {"enable_thinking": True, "add_generation_prompt": False, "chat_template": "other"}
    episode.ask(extra_body={"chat_template_kwargs": given})
    assert episode.prompt().endswith("Add.<|im_end|>\n<|im_start|>assistant\n")
    assert [message.split("'")[2] for message in caplog.messages] == list(given)[1:]


def test_other_sampling_settings_are_ignored_with_one_warning_each(serve, caplog):
    for episode in (serve("a", "b"), serve("a", "b")):
        episode.ask(temperature=0.7, top_p=1, frequency_penalty=0, user="me")
        episode.ask(temperature=0, seed=1, extra_body={"top_k": 3})
        assert {(p.temperature, p.top_k) for p in episode.script.params} == {(0.7, None)}
    assert [message.split("'")[2] for message in caplog.messages] == [
        "seed",
        "temperature",
        "top_k",
    ]


def said(content, role="user", **fields):
    return {"messages": [{"role": role, "content": content, **fields}]}


BAD_CALL = {"type": "function", "function": {"name": "add", "arguments": "{"}}
REFUSED = [
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": TOOLS[0]}, "tool_choice"),
    ({"parallel_tool_calls": False}, "parallel_tool_calls"),
    ({"response_format": {"type": "json_object"}}, "response_format"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"functions": [TOOLS[0]["function"]]}, "functions"),
    ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0"),
    ({"chat_template_kwargs": {"tools": TOOLS}}, "chat_template_kwargs"),
    (said([{"type": "image_url", "image_url": {"url": "data:,"}}]), "image_url"),
    (said(None), "content"),
    (said({"a": 1}), "content"),
    (said("a", role="critic"), "messages.0.role"),
    (said("", role="assistant", tool_calls=[BAD_CALL]), "arguments for add"),
    (said("", role="assistant", tool_calls=3), "tool call"),
    (said("\ud800"), "JSON"),
    ({"messages": []}, "messages"),
    ({"messages": "Add."}, "messages"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": "3"}, "max_tokens"),
    ({"n": 10**6}, "n:"),
    ({"stop": [""]}, "stop.0"),
    (b"{", "JSON"),
    (b"\xff", "JSON"),
    (b"[]", "object"),
    (b"[" * 10**5, "JSON"),
]


def test_what_cannot_be_honoured_is_refused_by_name(serve, caplog):
    episode = serve()
    for fields, name in REFUSED:
        body = fields if isinstance(fields, bytes) else {"messages": QUESTION, **fields}
        response = episode.post(body)
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error"), error
        assert name in error["message"]
    assert not episode.script.params
    assert not caplog.messages


def test_a_large_body_and_an_unknown_route_are_explained(serve):
    episode = serve()
    response = episode.post(b" " * (server.MAX_BODY_BYTES + 1))
    assert (response.status_code, "32 MiB" in response.text) == (413, True)
    with pytest.raises(openai.NotFoundError, match="v1/responses, only POST v1/chat/completions"):
        episode.client.responses.create(model="any", input="Add.")


@pytest.mark.parametrize("stream", [False, True])
def test_a_limit_and_a_failure_are_not_retried(stream, serve):
    episode = serve("a", turns=1)
    episode.ask()
    with pytest.raises(openai.BadRequestError, match="max_turns") as raised:
        episode.ask(stream=stream)
    assert raised.value.code == "context_length_exceeded"
    episode = serve(RuntimeError("out of memory"), "a")
    with pytest.raises(openai.InternalServerError, match="out of memory"):
        episode.ask(stream=stream)
    assert len(episode.script.params) == 1


def test_a_program_can_go_on_with_less_after_a_refusal(serve):
    episode = serve("a", "b", turns=2)
    with pytest.raises(openai.BadRequestError, match=r"n=3 is above agent\.max_turns"):
        episode.ask(n=3)
    too_long = {"messages": [{"role": "user", "content": "7" * 6000}]}
    for fields, cause in ((too_long, "max_tokens"), ({"n": 2}, "n=2 asks for more than the 1")):
        with pytest.raises(openai.BadRequestError, match=cause):
            episode.ask(**fields)
        assert episode.sampler.limit
        episode.ask()
        assert episode.sampler.limit is None


def test_coming_back_from_a_sub_agent_costs_only_what_is_new(serve):
    episode = serve(*"abababa")
    for number in range(7):  # each of the main agent's requests begins a sequence
        text = "Check." if number % 2 else "7" * (2000 + 10 * number)
        episode.ask([{"role": "user", "content": text}])
    main = [turn.trajectory for turn in episode.sampler.turns[::2]]
    grown = len(main[-1].prompt) - len(main[0].prompt) + len(main[-1].response)
    assert episode.sampler.sequences.response_tokens == grown + 3 * 2


def test_the_renderers_client_reads_the_token_route(serve):
    from renderers import Qwen3RendererConfig, create_renderer
    from renderers.client import OverlongPromptError, generate

    episode = serve(TWO_CALLS["qwen3"])
    tokenizer = copy.deepcopy(episode.reference)
    tokenizer.add_tokens(["<tool_response>", "</tool_response>"])  # the renderer looks them up
    renderer = create_renderer(tokenizer, Qwen3RendererConfig())

    async def ask(**fields):
        async with openai.AsyncOpenAI(base_url=episode.url, api_key="any") as client:
            fields |= {"model": "org/model", "messages": QUESTION, "tools": TOOLS}
            return await generate(client=client, renderer=renderer, **fields)

    reply = asyncio.run(ask(sampling_params={"max_tokens": 300}, cache_salt="1"))
    (sequence,) = episode.sampler.sequences.samples()
    assert reply["prompt_ids"] == list(sequence.prompt)
    assert reply["completion_ids"] == sequence.response.tolist()
    assert reply["completion_logprobs"] == sequence.log_probs.tolist()
    assert reply["finish_reason"] == "tool_calls"
    assert episode.script.params[0].max_new_tokens == 300
    with pytest.raises(OverlongPromptError, match=r"\(5000\)"):
        asyncio.run(ask(prompt_ids=[1] * 5001))

    for body, name in [
        ({"token_ids": [10**30]}, "token ids"),
        ({"token_ids": [1.5]}, "token_ids.0"),
        ({"token_ids": [1], "stream": True}, "stream"),
        ({"token_ids": [1], "sampling_params": {"stop_token_ids": [99]}}, "stop_token_ids"),
        ({"token_ids": [1], "sampling_params": {"ignore_eos": True}}, "ignore_eos"),
    ]:
        response = episode.post(body, "inference/v1/generate")
        assert (response.status_code, name in response.text) == (400, True), response.text


def send_by_hand(episode, body, header=""):
    url = urlsplit(episode.url)
    connection = socket.create_connection((url.hostname, url.port), WAIT)
    head = f"POST {url.path}/chat/completions HTTP/1.1\r\nHost: galley\r\n{header}"
    connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


def test_an_address_ends_with_its_episode_and_is_in_no_log(serve, caplog):
    caplog.set_level(logging.DEBUG, "aiohttp")
    caplog.set_level(logging.DEBUG, "galley")
    episode, other = serve(None), serve("a")
    for header in ("no colon\r\n", "Content-Encoding: gzip\r\n"):
        with send_by_hand(episode, "{}" * 20, header) as connection:
            assert b" 400 " in connection.recv(99)
    with send_by_hand(episode, json.dumps({"messages": QUESTION})) as connection:
        assert episode.script.waiting.wait(WAIT)
        episode.end()
        assert b" 404 " in connection.recv(99)
    assert episode.script.cancelled.wait(WAIT)
    with pytest.raises(openai.NotFoundError, match="episode ends"):
        episode.ask()
    assert other.ask().choices[0].message.content == "a"
    assert not caplog.messages


def test_a_request_is_cancelled_when_its_client_hangs_up(serve):
    episode = serve(None, "a")
    with send_by_hand(episode, json.dumps({"messages": QUESTION})):
        assert episode.script.waiting.wait(WAIT)
    assert episode.script.cancelled.wait(WAIT)
    assert episode.ask().choices[0].message.content == "a"


def test_a_wildcard_host_gives_the_machines_name(serve, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    episode = serve(host="0.0.0.0")
    assert episode.url.startswith("http://localhost:")
    assert [model.id for model in episode.client.models.list()] == ["org/model"]


def test_an_ipv6_host_is_in_brackets(serve):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    episode = serve("a", host="::1")
    assert episode.url.startswith("http://[::1]:")
    assert episode.ask().choices[0].message.content == "a"


def test_a_host_that_cannot_be_listened_on_is_named(serve):
    with pytest.raises(InputError, match=r"agent\.host.*'a\.\.b'"):
        serve(host="a..b")
