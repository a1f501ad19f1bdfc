import csv
import json
from dataclasses import replace

import pyarrow
import pytest
from pyarrow import parquet

from galley import InputError
from galley.data.audit import audit
from galley.data.prompts import open_prompts
from galley.data.sources import open_rows
from galley.data.stream import PromptStream
from galley.data.tasks import TASKS, task_rows
from galley.data.turns import assistant_turns
from galley.model.source import SourceModel
from galley.model.tokenizer import ChatTokenizer
from galley.recipe import Recipe
from support.runs import train, write_jsonl

ROWS = [{"question": f"Question {i}?", "answer": f"Because.\n#### {i}"} for i in range(30)]


@pytest.fixture
def prompts(checkpoint):
    tokenizer = ChatTokenizer(SourceModel.open(str(checkpoint)), {})

    def opened(train, algorithm="grpo", **keys):
        data = {"train": train if isinstance(train, list) else str(train), **keys}
        recipe = {"model": {"path": "a/b"}, "algorithm": {"name": algorithm}, "data": data}
        return open_prompts(Recipe.model_validate(recipe), tokenizer)

    return opened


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
    (trained,), (held_out,) = prompts(write_jsonl(tmp_path / "rows.jsonl", ROWS))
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
    (trained,), _ = prompts(path, system_prompt="Be brief.")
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


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": "7"},
        {"problem": "Q", "generated_solution": "So 7.", "expected_answer": "7"},
        {"question": "Q", "final_answer": "7", "r1_solution_1": "So 7.", "difficulty": 3.5},
        {"prompt": chat("Q"), "reward_model": {"ground_truth": "7"}, "data_source": "sums"},
        {"instruction": "Q", "input": "", "output": "7"},
        {"messages": chat("Q", "7")},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "7"}]},
        {" Question": "Q", "Final Answer": "7"},
    ],
    ids=lambda row: "-".join(row),
)
def test_usual_layouts_need_no_setup(row, prompts, tmp_path):
    ((prompt,),), _ = prompts(write_jsonl(tmp_path / "rows.jsonl", [row]))
    assert (prompt.question, prompt.row["answer"]) == ("Q", "7")


def test_any_other_layout_is_mapped(prompts, tmp_path):
    path = write_jsonl(
        tmp_path / "rows.jsonl", [{"text": "Q", "meta": {"gold": "7"}, "answer": "no"}]
    )
    ((prompt,),), _ = prompts(path, columns={"prompt": "text", "answer": "meta.gold"})
    assert (prompt.question, prompt.row["answer"]) == ("Q", "7")
    with pytest.raises(InputError, match=r"line 1: data.columns.prompt .* Did you mean 'text'"):
        list(prompts(path, columns={"prompt": "txt"})[0][0])


def scored_text(part, sample):
    return part.tokenizer._tokenizer.decode(sample.response[sample.loss_mask])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "yes", "rejected": "no"},
        {"prompt": chat("Q"), "chosen": chat("", "yes")[1:], "rejected": chat("", "no")[1:]},
        {"chosen": chat("Q", "yes"), "rejected": chat("Q", "no")},
        {"instruction": "Q", "input": "", "chosen": "yes", "rejected": "no"},
    ],
)
def test_preference_layouts_share_one_prompt(row, prompts, tmp_path):
    (part,), _ = prompts(write_jsonl(tmp_path / "rows.jsonl", [row]), "dpo")
    assert [scored_text(part, s) for s in part[0].samples] == ["yes<|im_end|>", "no<|im_end|>"]
    assert {part.tokenizer.decode(s.prompt) for s in part[0].samples} == {"user\nQ\nassistant\n"}


def test_sft_scores_each_assistant_turn_and_nothing_else(prompts, tmp_path):
    messages = chat("Q1", "A1", "Q2", "A2")
    rows = [{"messages": messages}, {"instruction": "Do", "input": "this", "output": 42}]
    (part,), _ = prompts(write_jsonl(tmp_path / "rows.jsonl", rows), "sft")
    (turns,), (alpaca,) = (prompt.samples for prompt in part)
    assert scored_text(part, turns) == "A1<|im_end|>A2<|im_end|>"
    whole = part.tokenizer.encode(part.tokenizer.render(messages, open_answer=False))
    assert (*turns.prompt, *turns.response) == whole[:-1]
    assert (
        part.tokenizer.decode([*alpaca.prompt, *alpaca.response])
        == "user\nDo\n\nthis\nassistant\n42"
    )


def test_turns_that_a_template_rewrites_are_separate_samples(checkpoint):
    tokenizer = ChatTokenizer(SourceModel.open(str(checkpoint)), {"enable_thinking": False})
    samples = assistant_turns(chat("Q1", "A1", "Q2", "end"), tokenizer)
    assert [tokenizer.decode(sample.response) for sample in samples] == ["A1", "end"]
    assert all(tokenizer.decode(sample.prompt).endswith("</think>\n\n") for sample in samples)


AWKWARD = [("Who, of all; agents?", "007"), ('A "quoted"\nline', "1.50"), ("Größe\tNA", "NA")]


@pytest.mark.parametrize(
    "form", ["csv", "semicolons", "tsv", "json", "wrapped", "lines", "parquet"]
)
def test_every_format_gives_the_same_text(form, prompts, tmp_path):
    rows = [{"question": question, "answer": answer} for question, answer in AWKWARD]
    suffix = {"semicolons": "csv", "wrapped": "json", "lines": "json"}.get(form, form)
    path = tmp_path / f"rows [1].{suffix}"
    if form == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif form == "lines":
        write_jsonl(path, rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps({"data": rows} if form == "wrapped" else rows, indent=1))
    else:
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            title = [["Question list, 2026"], []] * (form == "semicolons")
            lines = [*title, ["Question", "ANSWER", ""], *AWKWARD[:2], ["", ""], [], AWKWARD[2]]
            csv.writer(
                file, delimiter={"csv": ",", "semicolons": ";", "tsv": "\t"}[form]
            ).writerows(lines)
    (part,), _ = prompts(path)
    assert [(prompt.question, prompt.row["answer"]) for prompt in part] == AWKWARD


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", b"question,answer\n", "holds no rows"),
        ("a.csv", b'question,answer\n"a\nb",1\nc, d,2\n', "line 4 has 3 fields"),
        ("a.csv", b'question,answer\n"open,1\n', "line 2 has a stray quote"),
        ("a.csv", b"question,answer\n,1\n", "line 2: the field 'question' is empty"),
        ("a.csv", b"question,answer\nGr\xf6\xdfe,1\n", "line 2 is not UTF-8"),
        ("a.csv", b"question,Question\na,b\n", "'question' twice"),
        ("a.csv", b"text,label\na,b\n", "found text, label. data.columns.prompt"),
        ("a.json", b'[{"question": "a"},\n]', "line 2 is not JSON"),
        ("a.parquet", b"not parquet", "cannot be read as Parquet"),
        ("a.xlsx", b"", "Galley reads .jsonl"),
    ],
)
def test_bad_file_is_explained(name, content, expected, prompts, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=expected):
        list(prompts(tmp_path / name)[0][0])


def test_a_mixture_draws_by_weight_whatever_the_sizes(prompts, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": f"T{i}"} for i in range(5)])
    own = {"source": str(path), "weight": 3.0, "columns": {"prompt": "text"}}
    stream = PromptStream(prompts([own, {"source": "addition"}])[0], seed=0)
    drawn = [prompt.question for prompt in stream.take(40)]
    assert sorted(q for q in drawn if q[0] == "T") == sorted([f"T{i}" for i in range(5)] * 6)
    resumed = stream.from_the_start()
    resumed.skip(17)
    assert [prompt.question for prompt in resumed.take(23)] == drawn[17:]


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
    audit(parts, [], lambda prompt: None)
    stream = PromptStream(parts, seed=0)
    assert [prompt.question for prompt in stream.take(3)] == ["0", "2", "4"]
    assert (stream.dropped, len(encoded)) == (2, 205)


def test_parquet_rows_are_found_across_batches_and_row_groups(tmp_path):
    rows = [
        {"prompt": chat(f"Q{i}"), "reward_model": {"ground_truth": str(i)}, "kind": f"k{i // 50}"}
        for i in range(700)
    ]
    table = pyarrow.Table.from_pylist(rows)
    table = table.set_column(2, "kind", table["kind"].dictionary_encode())
    parquet.write_table(table, tmp_path / "rows.parquet", row_group_size=300)
    opened = open_rows(str(tmp_path / "rows.parquet"), validation=False)
    assert [opened[index] for index in reversed(range(len(opened)))] == rows[::-1]


def test_a_blank_answer_is_not_taken_from_another_column(prompts, tmp_path):
    ((prompt,),), _ = prompts(
        write_jsonl(tmp_path / "r.jsonl", [{"prompt": "Q", "answer": " ", "solution": "7"}])
    )
    assert prompt.row["answer"] == " "


def test_a_long_later_turn_counts_against_the_limit(prompts, checkpoint, tmp_path):
    rows = [{"messages": chat("Q", "A", "x" * length, "B")} for length in (10, 2000)]
    (part,), _ = prompts(write_jsonl(tmp_path / "rows.jsonl", rows), "sft")
    part = replace(
        part, tokenizer=ChatTokenizer(SourceModel.open(str(checkpoint)), {"enable_thinking": False})
    )
    assert [(len(prompt.samples), part.fits(prompt)) for prompt in part] == [(2, True), (2, False)]
