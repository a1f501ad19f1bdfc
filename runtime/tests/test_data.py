import datasets
import pytest

from galley import InputError
from galley.data.audit import audit
from galley.data.prompts import open_prompts
from galley.data.sources import open_rows
from galley.data.stream import PromptStream
from galley.data.tasks import TASKS, task_rows
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.recipe.schema import Data
from support.runs import train, write_jsonl

ROWS = [{"question": f"Question {i}?", "answer": f"Because.\n#### {i}"} for i in range(30)]


@pytest.fixture
def prompts(checkpoint):
    tokenizer = ChatTokenizer(SourceModel.open(str(checkpoint)), {})
    return lambda path, **keys: open_prompts(Data(train=str(path), **keys), tokenizer, 200)


@pytest.mark.parametrize("task", TASKS)
def test_held_out_rows_are_never_trained_on(task):
    trained, held_out = (
        {row["prompt"] for row in task_rows(task, held_out=side).table} for side in (False, True)
    )
    assert not trained & held_out
    assert 0.15 < len(held_out) / (len(trained) + len(held_out)) < 0.25


def test_a_held_out_sum_is_not_trained_in_the_other_order():
    held_out = {row["prompt"] for row in task_rows("addition", held_out=True).table}
    for prompt in held_out:
        a, b = prompt.removeprefix("What is ").removesuffix("?").split(" + ")
        assert f"What is {b} + {a}?" in held_out


def test_holdout_takes_a_tenth_of_a_file(prompts, tmp_path):
    trained, held_out = prompts(write_jsonl(tmp_path / "rows.jsonl", ROWS))
    assert len(held_out) == 3
    assert sorted(p.question for p in [*trained, *held_out]) == sorted(r["question"] for r in ROWS)


def test_each_pass_sees_every_row_once_in_a_new_order(prompts, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    stream = PromptStream(prompts(path, validation=None)[0], seed=0)
    first, second = ([p.question for p in stream.take(30)] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(row["question"] for row in ROWS)
    in_order = PromptStream(prompts(path, validation=None, shuffle=False)[0], seed=0)
    assert [p.row for p in in_order.take(30)] == ROWS


def test_a_windows_file_reads_as_a_clean_one(tmp_path):
    clean = write_jsonl(tmp_path / "clean.jsonl", ROWS)
    messy = tmp_path / "messy.jsonl"
    messy.write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n\r\n"))
    rows = open_rows(str(messy), validation=False)
    assert [rows[index] for index in range(len(rows))] == ROWS
    assert rows.where(2).endswith("line 5")


def test_system_prompt_goes_only_where_there_is_none(prompts, tmp_path):
    own = [{"role": "system", "content": "Own."}, {"role": "user", "content": "B"}]
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "A"}, {"prompt": own}])
    trained, _ = prompts(path, system_prompt="Be brief.")
    texts = [trained.tokenizer.decode(prompt.tokens) for prompt in trained]
    assert texts == [
        "system\nBe brief.\nuser\nA\nassistant\n",
        "system\nOwn.\nuser\nB\nassistant\n",
    ]


def test_long_repeated_and_leaked_rows_are_reported_before_training(prompts, tmp_path, caplog):
    path = write_jsonl(tmp_path / "t.jsonl", [*ROWS[:3], {"question": "x" * 99}, ROWS[0]])
    leaked = write_jsonl(tmp_path / "v.jsonl", [ROWS[9], ROWS[1]])
    trained, held_out = prompts(path, validation=str(leaked), max_prompt_tokens=50)
    audit(trained, held_out, lambda prompt: None)
    assert caplog.messages == [
        f"Rows longer than data.max_prompt_tokens=50, which are left out: 1 ({path}, line 4).",
        f"Rows that repeat an earlier prompt: 1 ({path}, line 5).",
        f"Validation rows also in training: 1 ({leaked}, line 2).",
    ]
    stream = PromptStream(trained, seed=0)
    assert all(len(prompt.tokens) <= 50 for prompt in stream.take(9))
    assert stream.dropped >= 2


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "holds no rows"),
        ('{"prompt": "a", "answer": 1}\n{"prompt": ', "line 2 is not JSON"),
        ('["a"]', "line 1 holds a list"),
        ('{"text": "a"}', "line 1: no field holds a prompt.*found text"),
        ('{"prompt": 5}', "line 1: the field 'prompt' must be text"),
        ('{"prompt": "a"}', "line 1: the reward needs .* 'answer'"),
        ('{"prompt": "%s", "answer": 1}' % ("x" * 2000), "Every training row is longer"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_data_is_explained(content, expected, tmp_path):
    (tmp_path / "rows.jsonl").write_text(content)
    with pytest.raises(InputError, match=expected):
        train(tmp_path / "run", f"data.train={tmp_path}/rows.jsonl", "reward.function=exact_match")


@pytest.mark.parametrize(
    ("source", "expected"),
    [("adition", "Did you mean 'addition'"), ("data/rows.jsonl", "no data file")],
)
def test_unknown_source_is_explained(source, expected):
    with pytest.raises(InputError, match=expected):
        open_rows(source, validation=False)


def test_a_hub_style_dataset_opens_by_config_and_split(tmp_path, monkeypatch):
    """The datasets library reads a repository's layout from a folder as it does from the Hub."""
    from galley.data.sources import _hub_rows

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    repository = tmp_path / "repository"
    repository.mkdir()
    write_jsonl(repository / "train.jsonl", ROWS[:20])
    write_jsonl(repository / "test.jsonl", ROWS[20:])
    monkeypatch.setattr(
        "galley.data.sources._hub_rows",
        lambda name, *rest: _hub_rows({"owner/sums": str(repository)}[name], *rest),
    )
    assert open_rows("owner/sums", validation=False)[0] == ROWS[0]
    assert open_rows("owner/sums:default", validation=True)[0] == ROWS[20]
    assert len(open_rows("owner/sums@train[:5]", validation=True)) == 5
    with pytest.raises(InputError, match="did not supply the dataset"):
        open_rows("owner/sums@nowhere", validation=False)
