"""The template with tools, against the checkpoint's own tokenizer."""

import json

import pytest
from transformers import AutoTokenizer

from galley.model.chat import Chat
from galley.model.locate import COMPANION_FILES, model_folder
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley_smollm2 import FAMILY
from support.chat import chat, write_tokenizer

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def source():
    return SourceModel(model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", COMPANION_FILES))


@pytest.fixture(scope="module")
def tokenizer(source):
    return ChatTokenizer(source, {}, with_tools=True)


def test_without_tools_it_renders_as_the_checkpoints_own(source, tokenizer):
    reference, system = (
        AutoTokenizer.from_pretrained(source.folder),
        {"role": "system", "content": "S"},
    )
    assert tokenizer.template.text != reference.chat_template
    for messages in (chat("Q"), [system, *chat(" Q\n", "", "R")], [*chat("Q", "A"), system]):
        for is_open in (True, False):
            assert tokenizer.template.render(messages, open_answer=is_open) == (
                reference.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=is_open
                )
            )


def test_a_tool_loop_is_one_sequence_that_an_export_renders_alike(source, tokenizer, tmp_path):
    tokenizer.require_tool_calls()
    AutoTokenizer.from_pretrained(source.folder).save_pretrained(tmp_path)
    tokenizer.write_chat_settings(tmp_path, steps=1)
    exported = AutoTokenizer.from_pretrained(tmp_path)

    episode, messages, sequence = Chat(tokenizer), chat("Q"), ()
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    for text in (call, f"Twice:\n{call}\n{call}", "A"):
        context = episode.context(messages, {"tools": TOOLS})
        assert context.tokens[: len(sequence)] == sequence
        assert exported.decode(context.tokens) == exported.apply_chat_template(
            messages, tools=TOOLS, tokenize=False, add_generation_prompt=True
        )
        sampled = (*(t for letter in text for t in tokenizer.encode(letter)), exported.eos_token_id)
        parsed, sequence = episode.read(context, sampled), context.tokens + sampled
        assert [each.arguments for each in parsed.calls] == [{"a": 1}] * text.count(call)
        messages += [parsed.message, *[{"role": "tool", "content": "1"}] * len(parsed.calls)]


def test_it_replaces_only_the_template_that_it_extends(source, tmp_path):
    assert not ChatTokenizer(source, {}).template.takes("tools")
    with_tools = FAMILY.tools_template.read_text().replace("To use one", "Call")
    for text in (with_tools, "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"):
        write_tokenizer(tmp_path, text)
        (tmp_path / "config.json").write_text(json.dumps(source.config))
        assert ChatTokenizer(SourceModel(tmp_path), {}, with_tools=True).template.text == text
    file = tmp_path / "chat_template.jinja"
    assert ChatTokenizer(source, {}, file, with_tools=True).template.text == text
