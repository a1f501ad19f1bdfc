import pytest

from galley import InputError
from galley.data.audit import audit
from galley.data.sources import open_rows
from galley.data.stream import PromptStream
from galley.data.tasks import TASKS, task_rows
from galley.model.tokenizer import ChatTokenizer
from support.data import prompt_opener
from support.runs import train, write_jsonl

ROWS = [{"question": f"Question {i}?", "answer": f"Because.\n#### {i}"} for i in range(30)]


@pytest.fixture
def prompts(checkpoint):
    return prompt_opener(checkpoint)


@pytest.mark.parametrize("task", TASKS)
def test_held_out_rows_are_never_trained_on(task):
    trained, held_out = (
        {row["prompt"] or row["seed"] for row in task_rows(task, held_out=side).table}
        for side in (False, True)
    )
    assert not trained & held_out
    assert 0.15 < len(held_out) / (len(trained) + len(held_out)) < 0.25


def test_a_held_out_sum_is_not_trained_in_the_other_order():
    held_out = {row["prompt"] for row in task_rows("addition", held_out=True).table}
    for prompt in held_out:
        a, b = prompt.removeprefix("What is ").removesuffix("?").split(" + ")
        assert f"What is {b} + {a}?" in held_out


def test_each_pass_sees_every_row_once_in_a_new_order(prompts, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    stream = PromptStream(prompts(path, validation=None)[0], seed=0)
    first, second = ([p.question for p in stream.take(30)] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(row["question"] for row in ROWS)
    in_order = PromptStream(prompts(path, validation=None, shuffle=False)[0], seed=0)
    assert [p.row for p in in_order.take(30)] == ROWS


def test_long_repeated_and_leaked_rows_are_reported_before_training(prompts, tmp_path, caplog):
    path = write_jsonl(tmp_path / "t.jsonl", [*ROWS[:3], {"question": "x" * 99}, ROWS[0]])
    leaked = write_jsonl(tmp_path / "v.jsonl", [ROWS[9], ROWS[1]])
    trained, held_out = prompts(path, validation=str(leaked), max_prompt_tokens=50)
    audit(trained, held_out)
    assert caplog.messages == [
        f"Rows longer than data.max_prompt_tokens=50, which are left out: 1 ({path}, line 4).",
        f"Rows that repeat an earlier one: 1 ({path}, line 5).",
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
        ('{"prompt": "%s", "answer": 1}' % ("x" * 2000), "Every training row of .* is longer"),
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


def chat(*turns):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]


def test_a_mixture_draws_by_weight_whatever_the_sizes(prompts, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": f"T{i}"} for i in range(5)])
    own = {"source": str(path), "weight": 3.0, "columns": {"prompt": "text"}}
    stream = PromptStream(prompts([own, {"source": "addition"}])[0], seed=0)
    drawn = [prompt.question for prompt in stream.take(40)]
    assert sorted(q for q in drawn if q[0] == "T") == sorted([f"T{i}" for i in range(5)] * 6)
    stream.seek(17)
    assert [prompt.question for prompt in stream.take(23)] == drawn[17:]


def test_large_data_is_read_as_it_comes_and_its_long_rows_are_counted(
    prompts, tmp_path, monkeypatch
):
    rows = [{"question": f"{i}" + "x" * 99 * (i % 2)} for i in range(12_000)]
    parts, _ = prompts(
        write_jsonl(tmp_path / "rows.jsonl", rows),
        validation=None,
        max_prompt_tokens=50,
        shuffle=False,
    )
    encode, encoded = ChatTokenizer.encode, []
    monkeypatch.setattr(ChatTokenizer, "encode", lambda *a: encoded.append(a) or encode(*a))
    audit(parts, [])
    stream = PromptStream(parts, seed=0)
    assert [prompt.question for prompt in stream.take(3)] == ["0", "2", "4"]
    # The first 200 rows, a sample of 1,000 of which 17 are among them, and the 5 drawn.
    assert (stream.dropped, len(encoded)) == (2, 200 + 1000 - 17 + 5)


def test_a_long_later_turn_counts_against_the_limit(checkpoint, tmp_path):
    rows = [{"messages": chat("Q", "A", "x" * length, "B")} for length in (10, 2000)]
    without_thinking = prompt_opener(checkpoint, enable_thinking=False)
    (part,), _ = without_thinking(write_jsonl(tmp_path / "rows.jsonl", rows), "sft")
    assert [(len(prompt.samples), part.fits(prompt)) for prompt in part] == [(2, True), (2, False)]
