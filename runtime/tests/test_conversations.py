"""Which tokens of a conversation are trained, under Qwen's real chat templates."""

import json
import random
import re

import pytest

from galley import InputError
from galley.family import Renderer
from support.chat import QWEN, chat, trained_runs

ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": ADD}]
OFF = {"chat_template_kwargs": {"enable_thinking": False}}
WORDS = ["one", "two", "Größe", "三", "😀", "a\nb", "a\n\nb", "{x}", '"q"', "assistant", "user"]


def call(**arguments):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}}


def random_conversation(rng):
    """Returns messages as templates expect them, each with a number of its own, and weights."""
    numbers = iter(range(1000))

    def text():
        return f"#{next(numbers)} " + " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))

    def answer(calls):
        message = {"role": "assistant", "content": "" if calls and rng.random() < 0.5 else text()}
        if rng.random() < 0.5:
            message["reasoning_content"] = text()
        if calls:
            values = [1, 2.5, True, None, [1, "b"], {"k": "v"}]
            message["tool_calls"] = [call(a=text(), b=rng.choice(values)) for _ in range(calls)]
        return message

    messages = [{"role": "system", "content": text()}] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        for calls in rng.choices([1, 2], k=rng.choice([0, 0, 1, 2])):
            messages += [
                answer(calls),
                *({"role": "tool", "content": text()} for _ in range(calls)),
            ]
        messages += [answer(0) for _ in range(rng.choice([1, 1, 1, 2]))]
    weights = [int(m["role"] == "assistant" and rng.random() < 0.7) for m in messages[:-1]]
    return messages, [*weights, 1]


def respelled(message, weight, rng):
    """Writes a message in one of the other forms in which users have it."""
    message = json.loads(json.dumps(message))
    if thinking := message.pop("reasoning_content", None):
        form = rng.choice(["inline", "reasoning_content", "reasoning", "thinking"])
        inline = f"<think>\n{thinking}\n</think>\n\n{message['content']}"
        message |= {"content": inline} if form == "inline" else {form: thinking}
    for each in message.get("tool_calls", ()):
        if rng.random() < 0.5:
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    if rng.random() < 0.3:
        text = message["content"]
        message["content"] = [
            {"type": "text", "text": t} for t in (text[:2], text[2:]) if t
        ] or None
    if message["role"] == "assistant" and (not weight or rng.random() < 0.5):
        message["weight"] = weight
    others = {"system": "developer", "user": "Human", "assistant": "gpt", "tool": "function"}
    message["role"] = rng.choice([message["role"], others[message["role"]]])
    return message


@pytest.mark.parametrize("thinking", [None, True, False])
@pytest.mark.parametrize("template", QWEN)
def test_random_conversations_have_the_templates_tokens_and_the_intended_mask(
    template, thinking, under
):
    model = under(template)
    encoder, reference = model.encoder(), model.reference
    for seed in range(25):
        rng = random.Random(seed)
        messages, weights = random_conversation(rng)
        arguments = {} if thinking is None else {"enable_thinking": thinking}
        if template in ("qwen3.6", "qwen3.8") and rng.random() < 0.5:
            arguments["preserve_thinking"] = rng.random() < 0.5
        tools = rng.choice([None, TOOLS])
        spelled = [respelled(m, weight, rng) for m, weight in zip(messages, weights, strict=True)]
        split = rng.choice([0, *(i for i, m in enumerate(messages) if m["role"] == "assistant")])
        row = {"prompt": spelled[:split], "completion": spelled[split:]}
        row = (row if split else {"messages": spelled}) | {"tools": tools}
        samples = encoder.encode(row | {"chat_template_kwargs": arguments}, "").samples

        def rendered(end, messages=messages, tools=tools, arguments=arguments, **more):
            keys = {"tools": tools, "return_dict": False, **arguments, **more}
            return reference.apply_chat_template(messages[:end], **keys)

        intended = [i for i, weight in enumerate(weights) if weight and i >= split]
        for sample in samples:
            runs = trained_runs(sample)
            for trained in (reference.decode(tokens) for is_trained, tokens in runs if is_trained):
                index = intended.pop(0)
                turn = rendered(index + 1, tokenize=False).rpartition("<|im_start|>assistant\n")[2]
                given = rendered(index, tokenize=False, add_generation_prompt=True)
                given = given.rpartition("<|im_start|>assistant\n")[2]
                expected = turn.removeprefix(given).removesuffix("\n")
                # A token that holds the prompt's last line break and the answer's first is trained.
                assert trained == "\n" * (given == "<think>\n" and expected[0] == "\n") + expected
                own = set(re.findall(r"#\d+", json.dumps(messages[index])))
                assert set(re.findall(r"#\d+", trained)) == own
            assert [token for _, tokens in runs for token in tokens] == rendered(index + 1)[:-1]
        assert not intended


def test_turns_share_a_sample_until_the_template_rewrites_one(under):
    row = {"messages": chat("Q1", "<think>\nT\n</think>\n\nA1", "Q2", "A2")}
    assert under("qwen3").show(row) == (
        "user\nQ1$\nassistant\n[<think>\nT\n</think>\n\nA1$] | "
        "user\nQ1$\nassistant\nA1$\nuser\nQ2$\nassistant\n[<think>\n\n</think>\n\nA2$]"
    )
    assert under("qwen3.8").show(row | {"reasoning_effort": "medium"}) == (
        "user\nQ1$\nassistant\n<think>\n[T\n</think>\n\nA1$]\n"
        "user\nQ2$\nassistant\n<think>[\n\n</think>\n\nA2$]"
    )


@pytest.mark.parametrize("template", QWEN)
def test_thinking_is_kept_whole_with_a_warning_when_it_is_turned_off(template, under, caplog):
    row = {"prompt": "Q", "chosen": "<think>\nAdd.\n</think>\n\n5", "rejected": "6"}
    assert under(template).show(row, "dpo", **OFF) == (
        "user\nQ$\nassistant\n[<think>\nAdd.\n</think>\n\n5$] | "
        "user\nQ$\nassistant\n<think>\n\n</think>\n\n[6$]"
    )
    assert caplog.messages == [
        "Thinking is turned off, but a row's thinking is trained on (first at row 1)."
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "response": "<think>T</think>A"},
        {"prompt": "Q", "response": "T\n</think>\n\nA"},
        {"prompt": "Q", "response": "A", "reasoning_content": "T"},
        {"prompt": "Q", "response": "<think>T</think>A", "reasoning": "on"},
        {"prompt": "Q", "response": "<think>T</think>A", "reasoning": "A judge's note"},
        {"messages": chat("Q", "A"), "reasoning": "T"},
        {"prompt": "Q", "response": "<think>\n\n</think>\n\nA", "thinking": "T"},
        {
            "messages": chat(
                "Q", [{"type": "thinking", "thinking": "T"}, {"type": "text", "value": "A"}]
            )
        },
    ],
)
def test_thinking_is_found_wherever_it_stands(row, under):
    assert under("qwen3.8").show(row).endswith("Q$\nassistant\n<think>\n[T\n</think>\n\nA$]")


def test_a_template_without_a_field_for_thinking_gets_it_inline(under):
    row = {"prompt": "Q", "response": "A", "reasoning": "T"}
    assert under("chatml").show(row) == "user\nQ$\nassistant\n[<think>\nT\n</think>\n\nA$]"
    written = {"prompt": "Q", "response": "<think>T</think> A"}
    assert under("chatml").show(written) == "user\nQ$\nassistant\n[<think>T</think> A$]"


@pytest.mark.parametrize(
    "answer", ["Write <think> first, and </think> last.", "End with </think>."]
)
def test_tags_that_an_answer_only_mentions_cut_nothing(answer, under):
    assert under("qwen3").show({"prompt": "Q", "response": answer}, **OFF).endswith(f"[{answer}$]")


def test_an_answer_is_trained_after_the_prompt_that_a_sampler_would_get(under):
    assert under("chatml").show({"messages": chat("Q1", "A1", "Q2", "A2")}, **OFF) == (
        "user\nQ1$\nassistant\n<think>\n\n</think>\n\n[A1$] | "
        "user\nQ1$\nassistant\nA1$\nuser\nQ2$\nassistant\n<think>\n\n</think>\n\n[A2$]"
    )


@pytest.mark.parametrize(
    "own",
    [
        OFF,
        {"chat_template_kwargs": '{"enable_thinking": false, "unset": null}'},
        {"enable_thinking": False},
        {"enable_thinking": "FALSE"},
    ],
)
def test_a_rows_template_arguments_override_the_recipes(own, under):
    keys = {"chat_template_kwargs": {"enable_thinking": True}}
    assert under("qwen3.5").encode({"prompt": "Q"}, "grpo", **keys).opens_thinking
    assert under("qwen3.5").show({"prompt": "Q"} | own, "grpo", **keys).endswith("</think>\n\n")


def test_a_row_cannot_steer_transformers_or_bring_a_template(under, caplog):
    own = {"add_generation_prompt": False, "chat_template": "{{ 1 }}", "mood": "calm"}
    shown = under("qwen3").show({"prompt": "Q", "chat_template_kwargs": own}, "grpo")
    assert shown == "user\nQ$\nassistant\n"
    assert [name in text for name, text in zip(own, caplog.messages, strict=True)] == [True] * 3


CALLED = [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "", "tool_calls": [call(a=2)]},
    {"role": "tool", "content": '{"sum": 2}'},
    {"role": "assistant", "content": "A"},
]
ADD_2 = '{"name": "add", "arguments": {"a": 2}}'


@pytest.mark.parametrize(
    "row",
    [
        {"messages": json.dumps(CALLED), "tools": json.dumps(TOOLS)},
        {"messages": repr(CALLED), "chat_template_kwargs": {"tools": TOOLS}},
        {
            "messages": [
                CALLED[0],
                {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a":2}'}},
                {"role": "function", "name": "add", "content": {"sum": 2}},
                CALLED[3],
            ],
            "functions": [ADD],
        },
        {
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "function_call", "value": ADD_2},
                {"from": "observation", "value": '{"sum": 2}'},
                {"from": "gpt", "value": "A"},
            ],
            "tools": [json.dumps(TOOLS[0])],
        },
        {
            "messages": chat(
                "Q",
                [{"type": "tool_use", "id": "t", "name": "add", "input": {"a": 2}}],
                [{"type": "tool_result", "tool_use_id": "t", "content": '{"sum": 2}'}],
                "A",
            ),
            "tools": TOOLS,
        },
        {
            "messages": [
                CALLED[0] | {"tools": TOOLS},
                {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a": 2}'},
                {"type": "function_call_output", "call_id": "c", "output": '{"sum": 2}'},
                CALLED[3],
            ]
        },
        {
            "messages": [
                *CALLED[:2],
                {"role": "tool", "content": '<tool_response>\n{"sum": 2}\n</tool_response>'},
                CALLED[3],
            ],
            "tools": TOOLS,
        },
    ],
    ids=["json", "pandas", "openai-functions", "sharegpt", "anthropic", "responses", "tagged"],
)
def test_every_form_of_tool_use_is_the_same_conversation(row, under):
    expected = under("qwen3.8").show({"messages": CALLED, "tools": TOOLS})
    assert "<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>$]\nuser\n<tool_r" in expected
    assert under("qwen3.8").show(row) == expected


def test_calls_may_be_a_rows_answers_or_follow_thinking(under):
    called = f"<tool_call>\n{ADD_2}\n</tool_call>$]"
    assert under("qwen3").show({"query": "Q", "answers": ADD_2, "tools": TOOLS}).endswith(called)
    turn = {"role": "function_call", "content": f"<think>\nT\n</think>\n\n{ADD_2}"}
    assert under("qwen3").show({"messages": [CALLED[0], turn]}).endswith(f"T\n</think>\n\n{called}")


def test_results_follow_the_order_of_their_calls(under):
    answer = {"role": "assistant", "tool_calls": [call(a=1) | {"id": name} for name in "xy"]}
    results = [{"role": "tool", "tool_call_id": name, "content": f"#{name}"} for name in "yx"]
    shown = under("qwen3").show({"prompt": [CALLED[0], answer, *results]}, "grpo")
    assert re.findall("#.", shown) == ["#x", "#y"]


def test_tools_that_the_system_prompt_lists_are_not_shown_again(under):
    row = {"system": json.dumps(TOOLS), "prompt": "Q", "tools": TOOLS}
    assert under("qwen3").show(row, "grpo") == f"system\n{row['system']}$\nuser\nQ$\nassistant\n"


def test_a_developers_message_joins_the_system_prompt(under):
    turns = [{"role": "system", "content": "S"}, {"role": "developer", "content": "D"}, *chat("Q")]
    assert under("qwen3.5").show({"prompt": turns}, "grpo").startswith("system\nS\n\nD$\nuser")


@pytest.mark.parametrize("key", [{"weight": "0"}, {"loss_mask": 0}, {"trainable": False}])
def test_other_spellings_of_a_weight_make_a_turn_context(key, under):
    turns = chat("Q1", "A1", "Q2", "A2")
    turns[1] |= key
    assert re.findall(r"\[.*?]", under("chatml").show({"messages": turns})) == ["[A2$]"]


def test_rl_prompts_show_their_tools(under):
    assert json.dumps(TOOLS[0]) in under("qwen3").show({"prompt": "Q", "tools": TOOLS}, "grpo")


def test_a_preference_may_span_a_tool_call(under):
    row = {"prompt": "Q", "chosen": CALLED[1:], "rejected": "No.", "reasoning_effort": "medium"}
    chosen, _ = under("qwen3.8").show(row, "dpo").split(" | ")
    assert [("add" in text, "sum" in text) for text in re.findall(r"\[[^]]*]", chosen)] == [
        (True, False),
        (False, False),
    ]
    with pytest.raises(InputError, match="DPO needs each answer as one sequence"):
        under("qwen3").show(row, "dpo")


def test_a_greeting_is_context(under, caplog):
    row = {"messages": [{"role": "assistant", "content": "Hi"}, *chat("Q", "A")]}
    assert under("qwen3.5").show(row, **OFF) == (
        "assistant\nHi$\nuser\nQ$\nassistant\n<think>\n\n</think>\n\n[A$]"
    )
    assert "before the user's first is not trained on" in caplog.text


NO_SYSTEM = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
ASKED = chat("Q")


def answered(**keys):
    return {"messages": [*ASKED, {"role": "assistant", "content": "A", **keys}]}


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        ("qwen3", {"messages": [{"role": "judge", "content": "A"}, *chat("A", "A")]}, "'judge'"),
        ("qwen3.8", {"messages": [*ASKED, {"role": "judge", "content": "J"}]}, "user, judge"),
        (NO_SYSTEM, answered() | {"system": "Q"}, "not show turn 1, whose role is 'system'"),
        (NO_SYSTEM, answered() | {"tools": TOOLS}, "not show its 'tools'"),
        (NO_SYSTEM, {"messages": CALLED}, "not show the tool calls of turn 2"),
        ("qwen3", answered() | {"tools": ["add"]}, "'tools' must be a list of JSON schemas"),
        ("qwen3", answered(role="user", tool_calls=[call()]), "only an assistant makes"),
        ("qwen3", answered(weight=0), "no assistant turn to learn from"),
        ("qwen3", answered(weight=0.5), "turn 2 of 'messages': its weight must be 0 or 1"),
        ("qwen3", answered(content=None), "neither 'content' nor 'tool_calls'"),
        ("qwen3", answered(content=float("nan")), "neither 'content' nor 'tool_calls'"),
        ("qwen3", answered(content=["a", "b"]), "content must be text"),
        ("qwen3", answered(content="<think>Hm"), "has no </think>"),
        ("qwen3", answered(content="<think>a</think>A", reasoning="b"), "thinking in its text"),
        ("qwen3", answered(content="cut \ud83d"), r"half of a character \('\\ud83d'\)"),
        ("qwen3", answered(function_call={"name": "f", "arguments": "{"}), "not a JSON object"),
        ("qwen3", {"messages": chat([{"type": "image_url", "image_url": {}}], "A")}, "'image_url'"),
        ("qwen3", answered() | {"images": ["a.png"]}, r"ignore=\[images\]"),
        ("qwen3", {"messages": '[{"role": "user", "content": "cut'}, "list of messages"),
        ("qwen3_instruct_2507.jinja", {"messages": [{"role": "x", "content": "?"}]}, "'x'"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_cannot_be_shown_is_an_error(template, row, expected, under):
    with pytest.raises(InputError, match=expected):
        under(template).encode(row)


def test_a_family_may_mark_thinking_its_own_way():
    renderer = Renderer(thinking_start="[T]", thinking_end="[/T]")
    assert renderer.parse_reply("[T]a[/T]b</think>c").text == "b</think>c"
    assert renderer.parse_reply(
        "a", opens_thinking=renderer.opens_thinking("[T]\n")
    ).is_still_thinking
