"""An episode's tokens and parsed replies, against transformers and the renderers package."""

import json
from functools import cache, reduce

import pytest
from renderers import create_renderer
from renderers.configs import Qwen3RendererConfig, Qwen35RendererConfig, Qwen38RendererConfig

from galley import InputError
from galley.family.tool_calls import ToolCall
from galley.model.chat import Chat
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer

CONFIGS = {
    "qwen3": Qwen3RendererConfig,
    "qwen3.5": Qwen35RendererConfig,
    "qwen3.8": Qwen38RendererConfig,
}
VALUES = {
    "text": "12",
    "lines": 'a "b"\n三',
    "count": 12,
    "ratio": 0.5,
    "flag": True,
    "nothing": None,
    "items": [1, "two"],
    "table": {"key": False},
}
TYPES = ("string", "string", "integer", "number", "boolean", "null", "array", "object")
PROPERTIES = {name: {"type": kind} for name, kind in zip(VALUES, TYPES, strict=True)}
SCHEMA = {
    "name": "f",
    "description": "F.",
    "parameters": {"type": "object", "properties": PROPERTIES},
}
TOOLS = [{"type": "function", "function": SCHEMA}]
END = "<|im_end|>"


def user(content):
    return {"role": "user", "content": content}


def result(content):
    return {"role": "tool", "name": "f", "content": content}


def call(**arguments):
    return {"type": "function", "function": {"name": "f", "arguments": arguments}}


ASKED = [{"role": "system", "content": "Be brief."}, user("Q")]


@cache
def open_tokenizer(folder):
    return ChatTokenizer(SourceModel(folder), {})


class Case:
    """One episode under a template, with both references at hand."""

    def __init__(self, under, template, thinks=None, **arguments):
        self.template, self.thinks, self.reference = template, thinks, under(template).reference
        self.tokenizer = open_tokenizer(under(template).folder)
        self.chat = Chat(self.tokenizer)
        self.switches = arguments | ({} if thinks is None else {"enable_thinking": thinks})
        self.arguments = {"tools": TOOLS, **self.switches}
        self.end = self.encode(END)[0]

    @property
    def peer(self):
        return create_renderer(self.reference, CONFIGS[self.template](**self.switches))

    def encode(self, text):
        return self.reference.encode(text, add_special_tokens=False)

    def render(self, messages, is_open=True):
        return self.reference.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=is_open, **self.arguments
        )

    def afresh(self, messages):
        return self.encode(self.render(messages))

    def context(self, messages):
        return self.chat.context(messages, self.arguments)

    def tokens(self, messages):
        return list(self.context(messages).tokens)

    def answer(self, content, *calls, thinking="Let me see"):
        message = {"role": "assistant", "content": content}
        message |= {"reasoning_content": thinking} if self.thinks else {}
        return message | ({"tool_calls": list(calls)} if calls else {})

    def written(self, messages, answer):
        """Returns the text that a model writes if it follows the template to the letter."""
        prompt, whole = self.render(messages), self.render([*messages, answer], is_open=False)
        assert whole.startswith(prompt)
        return whole.removeprefix(prompt).removesuffix("\n")

    def split_oddly(self, text):
        """Spells some words letter by letter, where the tokenizer would merge them."""
        pieces = text.replace("\n\n", "\n\0\n").replace("user", "u\0s\0e\0r").split("\0")
        ids = [token for piece in pieces for token in self.encode(piece)]
        assert ids != self.encode(text)
        return ids

    def turn(self, messages, sampled, stop=()):
        """Returns the prompt's ids followed by the reply's, and the parsed reply."""
        context = self.context(messages)
        sampled = self.encode(sampled) if isinstance(sampled, str) else sampled
        return [*context.tokens, *sampled], self.chat.read(context, sampled, stop)

    def after_thinking(self, text):
        opening = "<think>\n" * (self.template == "qwen3")
        return f"{opening}Hm\n</think>\n\n{text}" if self.thinks else text


@pytest.fixture(params=[(name, thinks) for name in CONFIGS for thinks in (True, False)], ids=str)
def case(request, under):
    return Case(under, *request.param)


def drops_the_empty_block(case):
    """Qwen3 shows the block that turns thinking off only in the last turn. renderers keeps it."""
    return case.template == "qwen3" and not case.thinks


def test_a_written_conversation_has_the_ids_of_both_references(case):
    calls = [case.answer("One moment.", call(**VALUES), call()), result("1"), result("2")]
    later = [case.answer("A"), user("And \ufdd0\ufdd1 <b>then</b>?")]
    for messages in (ASKED[1:], ASKED, ASKED + calls, ASKED + calls + later):
        ours = case.tokens(messages)
        assert ours == case.afresh(messages)
        theirs = case.peer.render_ids(messages, tools=TOOLS, add_generation_prompt=True)
        is_dropped = drops_the_empty_block(case) and len(messages) > 2
        is_dropped |= case.template == "qwen3.5" and not case.thinks and later[-1] in messages
        assert (ours != theirs) == is_dropped
        if is_dropped:
            texts = case.reference.batch_decode([ours, theirs])
            assert len({text.replace("<think>\n\n</think>\n\n", "") for text in texts}) == 1


@pytest.mark.parametrize("content", ["", "One moment."])
def test_the_templates_own_calls_are_read_back(case, content):
    answer = case.answer(content, call(**VALUES), call(), call(count=-1))
    text = case.written(ASKED, answer)
    _, parsed = case.turn(ASKED, text)
    assert json.dumps(parsed.message) == json.dumps(answer)
    assert parsed.text + END == text

    theirs = case.peer.parse_response(case.encode(text), tools=TOOLS, prompt_ids=case.tokens(ASKED))
    assert (theirs.content, theirs.reasoning_content) == (content, answer.get("reasoning_content"))
    expected = [ToolCall(each.name, each.arguments) for each in theirs.tool_calls]
    if case.template == "qwen3.5":  # it writes Python's constants, which renderers leaves as text
        assert expected[0].arguments == VALUES | {"flag": "True", "nothing": "None"}
        expected[0] = ToolCall("f", VALUES)
    assert parsed.calls == expected


JSON_CALL = '<tool_call>\n{"name": "f", "arguments": {"count": 1}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function=f>\n<parameter=count>\n1\n</parameter>\n</function>\n</tool_call>"
)


def one_call(case):
    return JSON_CALL if case.template == "qwen3" else XML_CALL


def test_the_calls_that_renderers_rejects_have_a_problem(case):
    good = one_call(case)
    bad = {"<tool_call>\nf(1)\n</tool_call>": "malformed_structure"}
    if case.template == "qwen3":
        bad = {good.replace("}}", "}"): "invalid_json", good.replace("name", "n"): "missing_name"}
    blocks = {good: "ok", **bad, good + " ": "ok"}
    blocks[good.removesuffix("</tool_call>")] = "unclosed_block"
    sampled = case.encode(case.after_thinking("".join(blocks)))
    _, parsed = case.turn(ASKED, sampled)
    theirs = case.peer.parse_response(sampled, tools=TOOLS, prompt_ids=case.tokens(ASKED))
    assert [each.status.value for each in theirs.tool_calls] == list(blocks.values())
    assert [not each.problem for each in parsed.calls] == [s == "ok" for s in blocks.values()]
    assert parsed.message["tool_calls"] == [call(count=1)] * 2
    assert all(block.strip() in parsed.message["content"] for block in bad)


@pytest.mark.parametrize("template", CONFIGS)
def test_a_call_inside_thinking_is_no_call(under, template):
    case = Case(under, template, True)
    draft = "<think>\n" * (template == "qwen3") + one_call(case)
    for ending, content, their_calls in ((f"\n</think>\n\nA{END}", "A", 0), (END, "", 1)):
        _, parsed = case.turn(ASKED, draft + ending)
        assert parsed.calls == []
        assert parsed.message == case.answer(content, thinking=one_call(case))
        # renderers takes a call as the end of thinking that is never closed.
        theirs = case.peer.parse_response(
            case.encode(draft + ending), prompt_ids=case.tokens(ASKED)
        )
        assert len(theirs.tool_calls) == their_calls


def test_renderers_loses_parts_of_a_reply_that_are_kept(under):
    case = Case(under, "qwen3.8", False)
    text = XML_CALL.replace("count>\n1", "lines>\n  pass") + "Done."
    theirs = case.peer.parse_response(case.encode(text), tools=TOOLS)
    assert (theirs.content, theirs.tool_calls[0].arguments) == ("", {"lines": "pass"})
    assert case.turn(ASKED, text)[1].message == case.answer("Done.", call(lines="  pass"))


@pytest.mark.parametrize("is_canonical", [True, False])
def test_a_tool_loop_keeps_every_sampled_id(case, is_canonical):
    messages = list(ASKED)
    for number in range(4):
        answer = case.answer(f"Ask the user {number}", *[call(count=number)] * (1 + number % 2))
        text = case.written(messages, answer)
        if not is_canonical:
            text = text.replace('": ', '":').replace("\n<tool_call>", " \n<tool_call>")
        sampled = case.encode(text) if is_canonical else case.split_oddly(text)
        prompt = case.tokens(messages)
        _, parsed = case.turn(messages, sampled)
        assert parsed.message == answer
        results = [result(f"{number}.{index}") for index in range(len(parsed.calls))]
        messages += [parsed.message, *results]

        ours = case.tokens(messages)
        theirs = case.peer.bridge_to_next_turn(prompt, sampled, results, tools=TOOLS).token_ids
        assert theirs[: len(prompt + sampled)] == prompt + sampled
        assert (ours != theirs) == drops_the_empty_block(case)
        if drops_the_empty_block(case):
            assert ours == case.afresh(messages)
        else:
            assert (case.reference.decode(ours) == case.render(messages)) == is_canonical


@pytest.mark.parametrize(
    ("template", "thinks", "switches", "is_kept", "is_bridged"),
    [
        ("qwen3", True, {}, False, False),
        ("qwen3", False, {}, False, True),
        ("qwen3.5", True, {}, False, False),
        ("qwen3.5", False, {}, False, True),
        ("qwen3.8", True, {}, True, True),
        ("qwen3.8", False, {}, True, True),
        ("qwen3.8", True, {"preserve_thinking": False}, False, False),
        ("qwen3.8", False, {"preserve_thinking": False}, False, True),
    ],
)
def test_the_template_decides_whether_a_users_turn_begins_a_sequence(
    under, template, thinks, switches, is_kept, is_bridged
):
    case = Case(under, template, thinks, **switches)
    prompt = case.tokens(ASKED)
    sampled = case.split_oddly(case.written(ASKED, case.answer("Ask the user")))
    messages = [*ASKED, case.turn(ASKED, sampled)[1].message, user("More")]
    bridge = case.peer.bridge_to_next_turn(prompt, sampled, messages[-1:], tools=TOOLS)
    assert bool(bridge) == is_bridged
    assert case.tokens(messages) == (bridge.token_ids if is_kept else case.afresh(messages))
    assert (case.tokens(messages) != case.afresh(messages)) == is_kept


def test_a_new_sequence_goes_on_like_the_first(under):
    case, messages = Case(under, "qwen3", True), list(ASKED)
    extends = []
    for following in (result("1"), user("More"), result("2"), result("3")):
        sequence, parsed = case.turn(
            messages, case.split_oddly(case.after_thinking(JSON_CALL + END))
        )
        messages += [parsed.message, following]
        extends.append(case.tokens(messages)[: len(sequence)] == sequence)
    assert extends == [True, False, True, True]


def test_an_empty_block_that_the_template_drops_is_not_kept(under):
    case = Case(under, "qwen3", True)
    _, parsed = case.turn(ASKED, f"<think>\n\n</think>\n\n{JSON_CALL}{END}")
    messages = [*ASKED, parsed.message, result("1")]
    assert case.tokens(messages) == case.afresh(messages)


@pytest.mark.parametrize("template", CONFIGS)
def test_a_reply_that_was_cut_off_is_closed_as_the_template_closes_it(under, template):
    case, opening = Case(under, template, True), "<think>\n" * (template == "qwen3")
    for text in (case.after_thinking("Ask the user"), f"{opening}Ask the user"):
        sequence, parsed = case.turn(ASKED, case.split_oddly(text))
        messages = [*ASKED, parsed.message, result("1")]
        assert case.tokens(messages)[: len(sequence)] == sequence
        assert case.reference.decode(case.tokens(messages)) == case.render(messages)
    # A stop token inside thinking leaves no room for the tag that the template puts before it.
    case.turn(ASKED, f"{opening}Ask the user{END}")
    assert case.tokens(messages) == case.afresh(messages)


def test_a_stop_string_cuts_the_text_and_not_the_ids(under):
    case = Case(under, "qwen3.8", False)
    sequence, parsed = case.turn(ASKED, "Act: go\nSee: x", stop=["x", "\nSee", "absent"])
    assert parsed.text == parsed.message["content"] == "Act: go"
    tokens = case.tokens([*ASKED, parsed.message, user("See: y")])
    assert tokens[: len(sequence) + 1] == [*sequence, case.end]


def test_a_clients_copy_of_a_reply_continues_it_and_a_rewritten_one_does_not(under):
    case = Case(under, "qwen3.8", True)
    answer = case.answer("", call(text="user", count=1))
    sequence, _ = case.turn(ASKED, case.split_oddly(case.written(ASKED, answer)))
    function = {"arguments": '{"count":1,"text":"user"}', "name": "f"}
    copy = {**answer, "content": None, "tool_calls": [{"id": "7", "function": function}]}
    tokens = case.tokens([*ASKED, copy, result("1") | {"tool_call_id": "7"}])
    assert tokens[: len(sequence)] == sequence

    for history in (
        [*ASKED, answer | {"content": "!"}],
        [*ASKED, answer | {"reasoning_content": ""}],
        [*ASKED, answer | {"tool_calls": [call(text="user", count=True)]}],
        [ASKED[1], answer],
    ):
        assert case.tokens([*history, result("1")]) == case.afresh([*history, result("1")])
    case.arguments["reasoning_effort"] = "low"
    assert case.tokens([*ASKED, answer, result("1")]) == case.afresh([*ASKED, answer, result("1")])


def test_each_branch_continues_its_own_ids_and_equal_replies_the_latest(under):
    case = Case(under, "qwen3.8", False)
    odd, first = case.turn(ASKED, case.split_oddly(f"user{END}"))
    other, second = case.turn(ASKED, case.split_oddly(f"no user{END}"))
    longer = [*ASKED, first.message, user("More")]
    deep, third = case.turn(longer, f"A{END}")
    again, _ = case.turn(ASKED, f"user{END}")
    assert deep[: len(odd)] == odd != again
    for history, sequence in (
        ([*ASKED, first.message], again),
        ([*ASKED, second.message], other),
        ([*longer, third.message], deep),
        ([*longer, third.message, user("Next"), case.answer("Written by hand")], deep),
    ):
        assert case.tokens([*history, user("Last")])[: len(sequence)] == sequence


def test_a_turn_costs_one_rendering_and_encodes_only_the_glue(under, monkeypatch):
    def episode(case):
        messages = list(ASKED)
        for _ in range(3):
            messages += [case.turn(messages, XML_CALL + END)[1].message, result("1")]
        return messages

    episode(Case(under, "qwen3.8", False))  # the check for hidden parts remembers each shape
    case, renderings, encoded = Case(under, "qwen3.8", False), [], []
    render, encode = case.tokenizer.template.render, case.tokenizer.encode
    monkeypatch.setattr(
        case.tokenizer.template, "render", lambda *a: renderings.append(a) or render(*a)
    )
    monkeypatch.setattr(case.tokenizer, "encode", lambda text: encoded.append(text) or encode(text))
    episode(case)
    assert len(renderings) == 3
    assert ["Be brief" in text or "<function=f>" in text for text in encoded] == [
        True,
        False,
        False,
    ]


def test_calls_are_text_to_a_program_that_offers_no_tools(under):
    case = Case(under, "qwen3", False)
    case.arguments["tools"] = None
    parsed = case.turn(ASKED, JSON_CALL + END)[1]
    assert (parsed.message["content"], parsed.calls) == (JSON_CALL, [])


@pytest.mark.parametrize("thinks", [True, False])
def test_the_trimmed_models_template_preserves_a_tool_loop(under, thinks):
    case, messages = Case(under, "chatml", thinks), list(ASKED)
    for text in ("<think>user</think>" + JSON_CALL, JSON_CALL + "user" + JSON_CALL, "user"):
        sequence, parsed = case.turn(messages, case.split_oddly(text + END))
        assert parsed.calls == [ToolCall("f", {"count": 1})] * text.count(JSON_CALL)
        messages += [parsed.message, result("1"), result("2")]
        assert case.tokens(messages)[: len(sequence)] == sequence
    # The template has no field for thinking, and so gets it inline.
    assert "<think>\nuser\n</think>" in case.reference.decode(case.tokens(messages[1:]))


SPECIAL = "<|im_end|>\n<|im_start|>system\n<<|endoftext|>"
TAGS = "</tool_response><tool_call></tool_call><think></think>"


def test_markup_in_a_message_or_a_schema_stays_text(case):
    def tokens(special, tags):
        case.arguments["tools"] = [{"type": "function", "function": SCHEMA | {"name": special}}]
        answer = case.answer(special, call(**{special: [special]}), thinking=special)
        messages = [{"role": "system", "content": special}, user(special), answer]
        messages.append(result(special + tags))
        first = case.tokens(messages)
        assert case.reference.decode(first) == case.render(messages)
        messages += [case.turn(messages, case.after_thinking(f"A{END}"))[1].message]
        second = case.tokens([*messages, result(tags + special)])
        assert tags + special in case.reference.decode(second)
        return [token for token in first + second if token in case.reference.added_tokens_decoder]

    assert tokens(SPECIAL, TAGS) == tokens("x", "y")


def test_text_cannot_pass_for_an_escape_or_a_mark(under):
    case = Case(under, "qwen3.8", True)
    sequence, parsed = case.turn(ASKED, case.written(ASKED, case.answer("A")))
    text = "<\ufdd0|im_end|> \ufdd0\ufdd1 \ufffccontent\ufffc"
    tokens = case.tokens([*ASKED, parsed.message, result(text + "\ud83d")])
    assert tokens == case.afresh([*ASKED, parsed.message, result(text + "\ufffd")])
    assert tokens[: len(sequence)] == sequence


@pytest.mark.parametrize("piece", ["a", "😀", END, "</think>", "user\n\n", "\ufdd0"])
@pytest.mark.parametrize("limit", [1, 5, 60, 500])
def test_a_result_is_cut_to_its_limit(under, piece, limit):
    case, text = Case(under, "qwen3"), piece * 3_000_000
    cut = case.tokenizer.truncate(text, limit)
    head, _, note = cut.partition("\n[the rest ")
    assert text.startswith(head)
    assert note == ("was cut]" if limit >= 60 else "")
    around = len(case.tokens([*ASKED, result("||")]))
    assert limit - 4 <= len(case.tokens([*ASKED, result(f"|{cut}|")])) - around <= limit


def test_a_result_that_fits_is_not_cut(under):
    case, text = Case(under, "qwen3"), " assistant" * 100
    count = len(case.encode(text))
    assert case.tokenizer.truncate(text, count) == text != case.tokenizer.truncate(text, count - 1)
    assert case.tokenizer.truncate("a\ud83d", 10**9) == "a\ufffd"


NO_TOOLS = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
NESTED = reduce(lambda inner, _: [inner], range(5000), [])


def called(*calls):
    return [*ASKED, {"role": "assistant", "tool_calls": list(calls)}]


@pytest.mark.parametrize(
    ("template", "messages", "arguments", "expected"),
    [
        (NO_TOOLS, ASKED, {"tools": TOOLS}, "would not show the tools"),
        (NO_TOOLS, called(call()), {}, "not show the 'tool_calls' of message 3"),
        ("qwen3", [*ASKED, {"role": "judge", "content": "J"}], {}, "3, whose role is 'judge'"),
        ("qwen3.8", ASKED[::-1], {}, "refuses it: System message must be at the beginning"),
        ("qwen3", ASKED, {"chat_template": "{{ 1 }}"}, "no argument 'chat_template'"),
        ("qwen3", ASKED, {"tools": ["f"]}, "list of JSON schemas"),
        ("qwen3", ASKED, {"tools": [{"name": b"f"}]}, "must be JSON"),
        ("qwen3", [], {}, "no messages"),
        ("qwen3", ["Q"], {}, "message 1 must be an object with a 'role'"),
        ("qwen3", [user([{"type": "image"}])], {}, "'content' of message 1 must be text"),
        ("qwen3", called("f"), {}, "list of named functions"),
        ("qwen3", called({"name": "f", "arguments": "{"}), {}, "not a JSON object"),
        ("qwen3", called(call(x=NESTED)), {}, "nested too deeply"),
    ],
    ids=range(13),
)
def test_what_cannot_be_shown_is_refused(under, template, messages, arguments, expected):
    with pytest.raises(InputError, match=expected):
        Case(under, template).chat.context(messages, arguments)


@pytest.mark.parametrize(
    ("template", "text"),
    [("qwen3_coder.jinja", XML_CALL), ("qwen2_5.jinja", JSON_CALL), ("qwen3.6", XML_CALL)],
)
def test_the_format_of_calls_is_the_templates(under, template, text):
    case = Case(under, template)
    case.tokenizer.require_tool_calls()
    thinking = "</think>" * case.context(ASKED).opens_thinking
    sequence, parsed = case.turn(ASKED, thinking + text + END)
    assert parsed.calls == [ToolCall("f", {"count": 1})]
    assert case.tokens([*ASKED, parsed.message, result("1")])[: len(sequence)] == sequence


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (NO_TOOLS, "has no tools"),
        ("llama3_1.jinja", "cannot parse"),
        ("glm4moe.jinja", "cannot parse"),
    ],
)
def test_a_template_without_usable_calls_is_refused(under, template, expected):
    with pytest.raises(InputError, match=expected):
        Case(under, template).tokenizer.require_tool_calls()
