"""`data.chat_template`, where an export stops, YaRN's limit and `galley data`."""

import json
import shutil

import pytest
import transformers
from typer.testing import CliRunner

from galley import InputError, load_recipe, train
from galley.cli import app
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.plan.checks import check_recipe
from galley_qwen3 import FAMILY
from support.chat import chat, real_template
from support.runs import write_jsonl

# It ends a turn with a token that neither the checkpoint nor the family names as an end.
OWN_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_start|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture
def base_model(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    return folder


def test_a_base_models_export_has_its_template_and_stops_as_taught(base_model, tmp_path, capsys):
    (template := tmp_path / "own.jinja").write_text(OWN_TEMPLATE)
    rows = [{"prompt": f"Ping {i}", "completion": "ok", "id": i} for i in range(4)]
    keys = [
        f"model.path={base_model}",
        f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}",
        f"run.dir={tmp_path / 'run'}",
        *("data.validation=null", "run.steps=20", "algorithm.rows_per_step=4", "optimizer.lr=0.01"),
    ]
    with pytest.raises(InputError, match=r"set data\.chat_template"):
        train(load_recipe("qwen3/tiny-sft", keys))
    export = train(
        load_recipe("qwen3/tiny-sft", [*keys, f"data.chat_template={template}"])
    ).model_dir
    assert "uses prompt, completion (response); leaves out id." in " ".join(
        "".join(capsys.readouterr()).split()
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    prompt = tokenizer.apply_chat_template(
        chat("Ping 1"), add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(export)
    tokens = model.generate(**prompt, max_new_tokens=9, do_sample=False)[0]
    assert tokenizer.decode(tokens) == "user: Ping 1<|im_start|>assistant: ok<|im_start|>"
    assert tokenizer.eos_token == "<|im_start|>"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "cannot be read"),
        (b"{{ '\xff' }}", "cannot be read"),
        (b"chatml", "must hold a Jinja template"),
        (b'{"chat_template": "{{ messages }}"}', "must hold a Jinja template"),
        (b"\n{% for %}", "not valid Jinja: line 2"),
    ],
)
def test_a_bad_template_file_is_explained(content, expected, checkpoint, tmp_path):
    if content:
        (tmp_path / "t.jinja").write_bytes(content)
    with pytest.raises(InputError, match=expected):
        ChatTokenizer(SourceModel(checkpoint), {}, tmp_path / "t.jinja")


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_yarn_lengthens_the_limit_by_its_factor(key):
    config = FAMILY.published["Qwen/Qwen3-0.6B"]
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}

    def check(config, longest):
        keys = ["data.max_prompt_tokens=72", f"rollout.max_new_tokens={longest - 72}"]
        check_recipe(load_recipe("qwen3/tiny", keys), config)

    check({**config, key: yarn}, 131072)
    with pytest.raises(InputError, match="the 131072 positions"):
        check({**config, key: yarn}, 131073)
    with pytest.raises(InputError, match="the 40960 positions"):
        check(config, 131072)


def test_galley_data_marks_the_trained_tokens_and_names_bad_rows(tmp_path):
    turns = chat("Q\x1b[2J", "wrong", "Again", "right")
    turns[1]["weight"] = 0
    rows = [{"messages": turns, "id": 1}, {"messages": chat("Q")}, {"messages": chat("no", "more")}]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    keys = [
        f"data.train={path}",
        f"data.chat_template={real_template('qwen3.jinja')}",
        f"data.chat_template_kwargs={json.dumps({'enable_thinking': False})}",
        "data.max_prompt_tokens=99",
    ]
    result = CliRunner().invoke(app, ["data", "qwen3/tiny-sft", *keys, "--rows", "2"])
    assert result.output == (
        f"--- {path}, line 1: 45 tokens, 6 trained\n"
        "<|im_start|>user\nQ\\x1b[2J<|im_end|>\n<|im_start|>assistant\nwrong<|im_end|>\n"
        "<|im_start|>user\nAgain<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n[[right<|im_end|>]]\n\n"
        f"--- Bad row: {path}, line 2: the conversation has no assistant turn to learn from.\n\n"
        f"Of {path}, Galley uses messages (conversation); leaves out id.\n"
    )
    assert isinstance(result.exception, InputError)
