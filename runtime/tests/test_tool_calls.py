"""Whatever a model writes between the tags of a call becomes a call, or a problem that it sees."""

import json
import pickle
import random

import pytest

from galley.family.tool_calls import ToolCall, parse_json_call, parse_xml_call, split_calls


def json_call(value):
    return f'<tool_call>{{"name": "f", "arguments": {{"x": {value}}}}}</tool_call>'


def xml_call(value):
    return f"<tool_call><function=f><parameter=x>\n{value}\n</parameter></function></tool_call>"


def tools(schema):
    return [{"type": "function", "function": {"name": "f", "parameters": {"properties": schema}}}]


OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "True", "True"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "    pass\n", "    pass\n"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        (OPTIONAL_TEXT, "12", "12"),
        (OPTIONAL_TEXT, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "number"]}, "12", 12),
        ({"type": ["string", "number"]}, "true", "true"),
        ({"anyOf": [{"type": "string"}, {"$ref": "#/$defs/Point"}]}, '{"a": 1}', {"a": 1}),
        (True, "1.5", 1.5),
        ({"type": {}, "anyOf": 3}, "1.5", 1.5),
    ],
)
def test_the_schema_types_an_xml_value(schema, text, expected):
    _, [call] = split_calls(xml_call(text), parse_xml_call, tools({"x": schema}))
    assert call == ToolCall("f", {"x": expected})
    assert type(call.arguments["x"]) is type(expected)


@pytest.mark.parametrize(
    ("parse", "body", "problem"),
    [
        (parse_json_call, "{'name': 'f'}", "not valid JSON"),
        (parse_json_call, '["f"]', 'with a "name"'),
        (parse_json_call, '{"name": 3}', 'with a "name"'),
        (parse_json_call, '{"name": "f", "arguments": [1]}', "must be a JSON object"),
        (parse_xml_call, "f(1)", "must begin with <function="),
        (parse_xml_call, "<function=f><parameter=x>1</function>", "not end with </parameter>"),
        (parse_xml_call, "<function=f></function><function=g></function>", "may hold only"),
    ],
)
def test_a_malformed_call_stays_in_the_text_and_spoils_no_other(parse, body, problem):
    good = json_call(1) if parse is parse_json_call else xml_call(1)
    text, calls = split_calls(f"a{good}b<tool_call>{body}</tool_call>c{good}d", parse, [])
    assert text == f"ab<tool_call>{body}</tool_call>cd"
    assert calls[0] == calls[2] == ToolCall("f", {"x": 1})
    assert problem in calls[1].problem


UNWRITABLE = {
    "deep": "[" * 100_000 + "]" * 100_000,
    "too deep to copy": "[" * 600 + "]" * 600,
    "long integer": "9" * 100_000,
    "not a number": "NaN",
    "infinite": "[1e999]",
}


@pytest.mark.parametrize("value", UNWRITABLE.values(), ids=UNWRITABLE)
def test_a_value_that_could_not_be_written_again_is_no_json(value):
    assert "not valid JSON" in split_calls(json_call(value), parse_json_call, [])[1][0].problem
    assert split_calls(xml_call(value), parse_xml_call, [])[1] == [ToolCall("f", {"x": value})]


def test_half_of_a_character_is_replaced():
    value, expected = r'{"\ud83d": ["\udc00", "\ud83d\ude00"]}', {"\ufffd": ["\ufffd", "😀"]}
    for write, parse in ((json_call, parse_json_call), (xml_call, parse_xml_call)):
        assert split_calls(write(value), parse, [])[1] == [ToolCall("f", {"x": expected})]


@pytest.mark.parametrize("parse", [parse_json_call, parse_xml_call])
@pytest.mark.parametrize("piece", ["<tool_call>", "<function=", "<parameter=x>", " "])
@pytest.mark.parametrize("end", ["", "</tool_call>"])
def test_a_flood_of_open_tags_is_one_malformed_call(parse, piece, end):
    text = "<tool_call><function=f>" + piece * 200_000 + "." + end
    kept, [call] = split_calls(text, parse, [])
    assert kept == text
    assert call.problem


@pytest.mark.parametrize("parse", [parse_json_call, parse_xml_call])
def test_any_mixture_of_pieces_gives_calls_that_can_be_stored(parse):
    pieces = [json_call("@"), xml_call("@"), "<tool_call>", "</tool_call>", "</parameter>", "@"]
    values = ["1", "{", "}", '"', r'"\ud800"', "-Infinity", "None", "[]", "\n", "\0", "<", "😀"]
    rng, problems = random.Random(0), set()
    for _ in range(2000):
        text = "".join(p.replace("@", rng.choice(values)) for p in rng.choices(pieces, k=4))
        for call in split_calls(text, parse, tools({"x": OPTIONAL_TEXT}))[1]:
            json.dumps(vars(call), allow_nan=False, ensure_ascii=False).encode()
            assert pickle.loads(pickle.dumps(call)) == call
            problems.add(bool(call.problem))
    assert problems == {False, True}
