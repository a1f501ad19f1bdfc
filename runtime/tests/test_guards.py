"""Input that is too large, too deep, secret, or code."""

import json
import shutil

import pytest

import galley
from galley import InputError
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.sampler.builtin.sampler import BuiltinSampler
from galley.trainer.trainer import Trainer
from support.runs import train, write_jsonl

LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 20))
DEEP_BY_ALIAS = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#" * 2**20, "larger than 256 KiB"),
        ("a: " + "[" * 50_000, "nested more than 32 deep"),
        (DEEP_BY_ALIAS, "nested more than 32 deep"),
        (LAUGHS, "256 KiB with its aliases"),
        ("a: &a [*a]", "holds itself"),
        ("a: !!python/object/apply:os.getpid []", "cannot be read as YAML"),
        ("extends: mine.yaml", "in a circle"),
    ],
    ids=lambda text: text[:24],
)
def test_a_recipe_past_a_limit_is_refused(text, expected, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=expected):
        galley.load_recipe(tmp_path / "mine.yaml")


def test_ordinary_aliases_and_long_lines_of_descent(tmp_path):
    (tmp_path / "0.yaml").write_text("extends: qwen3/tiny\nrollout: {top_k: &k 7}\nrun: {seed: *k}")
    for n in range(1, 40):
        (tmp_path / f"{n}.yaml").write_text(f"extends: {n - 1}.yaml")
    assert galley.load_recipe(tmp_path / "20.yaml").run.seed == 7
    with pytest.raises(InputError, match="more than 32 ancestors"):
        galley.load_recipe(tmp_path / "39.yaml")
    with pytest.raises(InputError, match="nested more than 32 deep"):
        galley.load_recipe("qwen3/tiny", ["a." * 5000 + "b=1"])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (json.dumps({"prompt": "x" * 5_000_000}), "line 2: it has 5,000,0.. characters"),
        ("[" * 10**5, "line 2 is nested"),
    ],
    ids=["long", "deep"],
)
def test_a_row_past_a_limit_is_refused(line, expected, tmp_path):
    (tmp_path / "rows.jsonl").write_text(f'{{"prompt": "a"}}\n{line}\n')
    with pytest.raises(InputError, match=expected):
        train(tmp_path / "run", f"data.train={tmp_path / 'rows.jsonl'}")


@pytest.mark.parametrize(
    "override",
    [
        "reward.arguments.api_key=0123456789abcdef",
        "reward.arguments.secretKey=0123456789abcdef",
        "reward.arguments.headers.Authorization=Bearer 0123456789abcdef",
        "reward.arguments.cache=redis://:0123456789@db",
        "reward.extra=[{function: f.py:f, arguments: {url: 'http://me:0123456789abcdef@judge'}}]",
        "data.system_prompt=Use 0123456789abcdef-from-the-environment",
    ],
)
def test_a_secret_in_a_recipe_is_refused_without_being_shown(override, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", "0123456789abcdef-from-the-environment")
    with pytest.raises(InputError, match="looks like a token") as refusal:
        galley.load_recipe("qwen3/tiny", [override])
    assert "0123456789" not in str(refusal.value)


def test_a_tokenizers_token_and_an_example_url_are_no_secrets():
    keys = [
        "reward.arguments.stop_token=THE_END_OF_THE_ANSWER",
        "data.system_prompt=As in db://user:password@host",
    ]
    assert galley.load_recipe("qwen3/tiny", keys).reward.arguments


def test_a_secret_in_a_rewards_error_or_a_row_reaches_neither_log_nor_folder(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("JUDGE_API_KEY", "0123456789abcdef")
    (tmp_path / "judge.py").write_text(
        "import os\ndef score(response, row):\n"
        "    if row['answer']: raise ValueError(os.environ['JUDGE_API_KEY'])\n    return 0\n"
    )
    rows = [{"prompt": f"{n} 0123456789abcdef", "answer": n % 2} for n in range(4)]
    keys = [f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}", "run.steps=1"]
    run = train(tmp_path / "run", *keys, f"reward.function={tmp_path}/judge.py:score").run_dir
    output = capsys.readouterr().out
    assert "ValueError: [JUDGE_API_KEY]" in output
    stored = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert b"0123456789abcdef" not in stored + output.encode()


def test_a_models_own_code_never_runs(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "model")
    (model / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Thing: ...")
    for file, classes in (
        ("config.json", {"AutoConfig": "theirs.Thing", "AutoModelForCausalLM": "theirs.Thing"}),
        ("tokenizer_config.json", {"AutoTokenizer": [None, "theirs.Thing"]}),
    ):
        (model / file).write_text(
            json.dumps(json.loads((model / file).read_text()) | {"auto_map": classes})
        )
    assert train(tmp_path / "run", f"model.path={model}", "run.steps=1").metrics[-1]["step"] == 1
    assert not (tmp_path / "ran").exists()


def test_the_sampled_ids_are_trained_and_each_step_draws_anew(tmp_path, monkeypatch):
    sampled, trained = [], []
    sample, accumulate = BuiltinSampler.sample, Trainer.accumulate

    async def sample_and_note(*arguments, **keywords):
        trajectory = await sample(*arguments, **keywords)
        if len(sampled) == len(trained):  # this is a step's first
            sampled.append(set())
        sampled[-1].add(tuple(trajectory.response))
        return trajectory

    def accumulate_and_note(self, samples, loss):
        trained.append({tuple(sample.response) for sample in samples})
        return accumulate(self, samples, loss)

    monkeypatch.setattr(BuiltinSampler, "sample", sample_and_note)
    monkeypatch.setattr(Trainer, "accumulate", accumulate_and_note)
    rows = write_jsonl(tmp_path / "one.jsonl", [{"prompt": "the same"}])
    run = train(tmp_path / "run", f"data.train={rows}", "optimizer.lr=1e-12", "run.steps=2").run_dir
    assert trained == sampled
    assert not sampled[0] & sampled[1]
    tokenizer = ChatTokenizer(SourceModel(run / "base"), {})
    assert any(tokenizer.encode(tokenizer.decode(ids)) != ids for ids in sampled[0]), (
        "it would show"
    )
