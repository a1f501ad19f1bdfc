"""Reading files of each format, and folders, globs and lists of them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import resource
import zipfile
import zlib

import datasets
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import galley
from galley import InputError, RunError
from galley.data.fingerprint import fingerprint_table, table_changes
from galley.data.sources import open_rows
from support.data import prompt_opener
from support.runs import write_jsonl

ROWS = [{"question": f"Question {i}?", "answer": f"Because.\n#### {i}"} for i in range(30)]
AWKWARD = [("Who, of all; agents?", "007"), ('A "quoted"\nline', "1.50"), ("Größe\tNA", "NA")]


def read(source, *, validation=False):
    names = list(map(str, source)) if isinstance(source, list) else str(source)
    rows = open_rows(names, validation=validation)
    return [rows[index] for index in range(len(rows))]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        write_jsonl(path, rows)
    return path


def cells(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    return [tuple(row.values()) for row in read(tmp_path / name)]


@pytest.mark.parametrize(
    "form", ["csv", "semicolons", "tsv", "json", "wrapped", "lines", "parquet"]
)
def test_every_format_gives_the_same_text(form, checkpoint, tmp_path):
    rows = [{"question": question, "answer": answer} for question, answer in AWKWARD]
    suffix = {"semicolons": "csv", "wrapped": "json", "lines": "json"}.get(form, form)
    path = tmp_path / f"rows [1].{suffix}"
    if form in ("parquet", "lines"):
        write(path, rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps({"data": rows} if form == "wrapped" else rows, indent=1))
    else:
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            title = [["Question list, 2026"], []] * (form == "semicolons")
            lines = [*title, ["Question", "ANSWER", ""], *AWKWARD[:2], ["", ""], [], AWKWARD[2]]
            csv.writer(
                file, delimiter={"csv": ",", "semicolons": ";", "tsv": "\t"}[form]
            ).writerows(lines)
    (part,), _ = prompt_opener(checkpoint)(path)
    assert [(prompt.question, prompt.row["answer"]) for prompt in part] == AWKWARD


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", b"question,answer\n", "holds no rows"),
        ("a.csv", b"", "holds no rows"),
        ("a.csv", b'question,answer\n"a\nb",1\nc, d,2\n', "line 4 has 3 fields"),
        ("a.csv", b'question,answer\n"open,1\n', "line 2 has a stray quote"),
        ("a.csv", b'question,answer\na,1\n"open,1\nb,2\n', "line 3 has a stray quote"),
        ("a.tsv", b'question\tanswer\n"two\nlines"\t1\n"cut\nshort', "line 4 has a stray quote"),
        ("a.csv", b"question,answer\n,1\n", "line 2: the field 'question' is empty"),
        ("a.csv", b"question,answer\nGr\xf6\xdfe,1\n", "line 2 is not UTF-8"),
        ("a.csv", "question,answer\r\na,1\r\n".encode("utf-16"), "is not UTF-8"),
        ("a.csv", b"question,answer\ra,1\r", "CR alone"),
        ("a.csv", b"question,Question\na,b\n", "'question' twice"),
        ("a.csv", b"title,label\na,b\n", "found title, label. data.columns.prompt"),
        ("a.json", b'[{"question": "a"},\n]', "line 2 is not JSON"),
        ("a.json", b'{"train": [], "test": []}', r"holds 2 \(train, test\)"),
        ("a.jsonl", b'{"answer": %s}' % (b"1" * 5000), "line 1 .* too long a number"),
        ("a.parquet", b"not parquet", "cannot be read as Parquet"),
        ("a.arrow", b"not arrow", "a.arrow cannot be read"),
        ("a.jsonl.gz", gzip.compress(b"{}\n" * 99, mtime=0)[:-9], "cannot be unpacked"),
        ("a.jsonl.zst", b"not zstd", "cannot be unpacked"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}\n\n{"pro', mtime=0), "gz, line 3 is not"),
        ("a.xlsx", b"", "Galley reads .jsonl"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_bad_file_is_explained(name, content, expected, checkpoint, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=expected):
        list(prompt_opener(checkpoint)(tmp_path / name)[0][0])


def test_a_windows_file_reads_as_a_clean_one(tmp_path):
    clean = write_jsonl(tmp_path / "clean.jsonl", ROWS)
    messy = tmp_path / "messy.jsonl"
    messy.write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read(messy) == ROWS
    assert open_rows(str(messy), validation=False).where(2).endswith("line 5")


def test_json_values_keep_their_types_from_row_to_row(tmp_path):
    rows = [{"prompt": "a", "answer": 7}, {"prompt": [{"role": "user"}], "answer": "2020-01-01"}]
    rows.append({"question": "c", "answer": 0.5, "more": None})
    assert json.dumps(read(write(tmp_path / "rows.jsonl", rows))) == json.dumps(rows)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    rows=st.lists(st.tuples(*[st.text(' ,;"|\t\r\nab', max_size=5)] * 2), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_cells_are_read_as_they_were_written(rows, delimiter, quoting, tmp_path_factory):
    rows, text = [(*row, "x") for row in rows], io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows([("prompt", "completion", "id"), *rows])
    assert cells(tmp_path_factory.getbasetemp(), "written.csv", text.getvalue()) == rows


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('prompt,completion\n"if x:\n","  y()\n  z()\n"\n', [("if x:\n", "  y()\n  z()\n")]),
        ("prompt,completion\nif x:,  pass\n", [("if x:", "  pass")]),
        ('question, answer\nWhy, "a, b"\nHow, so\n', [("Why", "a, b"), ("How", "so")]),
        ('question,answer\nWhy, "a, b"\n', [("Why", "a, b")]),
        ("question,answer,solution\nWhy\n", [("Why", "", "")]),
        ("```csv\nquestion,answer\na,1\n```\n", [("a", "1")]),
        ("question,answer\na,1\nquestion,answer\nb,2\n", [("a", "1"), ("b", "2")]),
        (
            'prompt,tag\n"Fill in:\n| Problem | Answer |",t\n',
            [("Fill in:\n| Problem | Answer |", "t")],
        ),
        ('id,prompt\n1,"Copy:\nquestion,answer\n"\n', [("1", "Copy:\nquestion,answer\n")]),
    ],
)
def test_csv_cells(content, expected, tmp_path):
    assert cells(tmp_path, "a.csv", content) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('"Hi" means?\thello\nb\t"c"\n', [('"Hi" means?', "hello"), ("b", '"c"')]),
        ('Ditto?\t"\nb\t2\nA foot?\t12"\n', [("Ditto?", '"'), ("b", "2"), ("A foot?", '12"')]),
        ('"Tis so\t1\nb\t2\n', [('"Tis so', "1"), ("b", "2")]),
        ('"two\nlines"\t"say ""a"""\n', [("two\nlines", 'say "a"')]),
        ('Loop\t"for x:\n\tpass"\n', [("Loop", "for x:\n\tpass")]),
        ('"a"\t"1"\n', [("a", "1")]),
    ],
)
def test_the_quotes_of_a_tsv_enclose_cells_or_are_text(content, expected, tmp_path):
    assert cells(tmp_path, "a.tsv", f"question\tanswer\n{content}") == expected


def test_what_a_table_leaves_in_doubt_is_reported(tmp_path, caplog):
    cells(tmp_path, "a.tsv", 'Quiz\nquestion\tanswer\na\t"\nb\t2"\n')
    assert "line 2 is read as the header" in caplog.text
    assert "line 3 opens a quote that would make one cell of the rows up to line 4" in caplog.text
    cells(tmp_path, "a.csv", "question,answer\na,1\nExported on Monday\n")
    assert "line 3 has one field" in caplog.text


def test_the_checksums_of_the_first_release_still_match(checkpoint, tmp_path):
    def changes(content):
        (tmp_path / "a.csv").write_bytes(content)
        (part,), _ = prompt_opener(checkpoint)(tmp_path / "a.csv")
        return list(table_changes(recorded, fingerprint_table(part), part))

    # That release stripped cells, and left out those after a short row's end.
    rows = [{"answer": "1\n2", "question": "a"}, {"question": "b"}]
    checksums = [zlib.crc32(json.dumps(row).encode()) for row in rows]
    recorded = {"count": 2, "rows": checksums, "bytes": None}
    assert not changes(b'question,answer\r\n a ," 1\r\n2\n"\r\nb\r\n')
    assert changes(b'question,answer\r\n a ," 1\r\n3\n"\r\nb\r\n')


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
        {"conversations": [{"from": "human", "value": "a"}]},
        {"question": "a", "answer": "b"},
        {"question": "a", "choices": ["b", "c"]},
    ],
)
def test_a_json_file_may_be_one_row(row, tmp_path):
    (tmp_path / "one.json").write_text(json.dumps(row))
    assert read(tmp_path / "one.json") == [row]
    (tmp_path / "wrapped.json").write_text(json.dumps({"conversations": [row, row]}))
    assert read(tmp_path / "wrapped.json") == [row, row]


def test_parquet_rows_are_found_across_batches_and_row_groups(tmp_path):
    rows = [{"reward_model": {"ground_truth": str(i)}, "kind": f"k{i // 50}"} for i in range(700)]
    table = pyarrow.Table.from_pylist(rows)
    table = table.set_column(1, "kind", table["kind"].dictionary_encode())
    parquet.write_table(table, tmp_path / "rows.parquet", row_group_size=300)
    opened = open_rows(str(tmp_path / "rows.parquet"), validation=False)
    assert [opened[index] for index in reversed(range(len(opened)))] == rows[::-1]


def test_json_values_in_arrow_tables_are_parsed(tmp_path):
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "tool", "content": [1]}]}]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    table = datasets.Dataset.from_list(rows, features)
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "rows.parquet") == read(tmp_path / "saved") == rows


def zipped(content):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("rows", content)
    return packed.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    "zip": zipped,
}


@pytest.mark.parametrize("ending", COMPRESSORS)
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_compressed_shards_read_as_plain_ones(suffix, ending, tmp_path):
    for n in range(3):
        plain = write(tmp_path / f"{n}.{suffix}", ROWS[10 * n :][:10])
        packed = COMPRESSORS[ending](plain.read_bytes().rstrip())
        plain.rename(f"{plain}.{ending}").write_bytes(packed)
    assert read(tmp_path) == ROWS


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_folder_a_glob_and_a_list_are_one_table_in_order(suffix, tmp_path, caplog):
    folder = tmp_path / "rows [1]"
    files = [write(folder / f"part-{n}.{suffix}", ROWS[2 * n :][:2]) for n in range(15)]
    for name in ("README.md", "_SUCCESS", "dataset_infos.json", f".part-0.{suffix}"):
        (folder / name).write_text("{}")
    assert read(folder) == read(folder / "*") == read(tmp_path / f"**/*.{suffix}") == ROWS
    assert read([files[1], files[0]]) == ROWS[2:4] + ROWS[:2]
    assert open_rows(str(folder), validation=False).where(21).startswith(f"{files[10]}, ")
    assert not caplog.messages


def test_many_shards_need_few_open_files(tmp_path):
    for n in range(600):
        (tmp_path / f"{n}.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "%d"}' % n))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        assert read(tmp_path) == [{"prompt": str(n)} for n in range(600)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"),
        ("train/0.jsonl", "validation/0.jsonl"),
        ("sums.csv", "sums_test.csv"),
    ],
)
def test_a_folder_gives_training_and_validation_their_own_splits(train, test, tmp_path, caplog):
    write(tmp_path / train, ROWS[:20])
    write(tmp_path / test, ROWS[20:])
    assert read(tmp_path) == ROWS[:20]
    assert f"left out of training: {tmp_path / test}" in caplog.text
    assert read(tmp_path, validation=True) == ROWS[20:]
    assert len(read(tmp_path / "*")) == len(read(tmp_path / "**")) == 30
    assert f"another split, which is trained on: {tmp_path / test}" in caplog.text


def write_card(folder, configs):
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n# Sums\n")


def test_a_hub_datasets_card_says_which_files_are_which(tmp_path):
    for name, rows in (("easy/a", ROWS[:5]), ("easy/b", ROWS[5:9]), ("hard/a", ROWS[9:])):
        write(tmp_path / f"{name}.parquet", rows)
    splits = [{"split": "train", "path": "easy/a*"}, {"split": "test", "path": ["easy/b*"]}]
    easy = {"config_name": "easy", "data_files": splits}
    hard = {"config_name": "hard", "data_files": "hard/*"}
    write_card(tmp_path, [easy, hard])
    with pytest.raises(InputError, match="holds the configs easy, hard"):
        read(tmp_path)
    write_card(tmp_path, [easy, hard | {"default": True}])
    assert read(tmp_path) == ROWS[9:]
    write_card(tmp_path, [easy, {"config_name": "not downloaded", "data_files": "other/*"}])
    assert (read(tmp_path), read(tmp_path, validation=True)) == (ROWS[:5], ROWS[5:9])


def test_saved_datasets_are_read(tmp_path):
    train, test = datasets.Dataset.from_list(ROWS[:20]), datasets.Dataset.from_list(ROWS[20:])
    datasets.Dataset.from_list(ROWS * 50).save_to_disk(tmp_path / "long")
    assert read(tmp_path / "long") == ROWS * 50
    train.with_format("numpy", columns=["question"]).save_to_disk(tmp_path / "one", num_shards=3)
    assert read(tmp_path / "one") == read(tmp_path / "one/*.arrow") == ROWS[:20]
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both")
    assert read(tmp_path / "both") == ROWS[:20]
    assert read(tmp_path / "both", validation=True) == read(tmp_path / "both/test") == ROWS[20:]


@pytest.mark.parametrize(
    ("names", "source", "expected"),
    [
        (["notes.txt"], "", "holds no data file"),
        (["a.jsonl"], "*.parquet", "No data file matches"),
        (["test.jsonl"], "", "has no split 'train'. It has 'test' in"),
        (["a.jsonl", "a.parquet"], "", "both a.jsonl and a.parquet"),
        (["a.jsonl", "a.jsonl.gz"], "", "both a.jsonl and a.jsonl.gz"),
    ],
)
def test_an_ambiguous_folder_is_explained(names, source, expected, tmp_path):
    for name in names:
        write(tmp_path / name, ROWS)
    with pytest.raises(InputError, match=expected):
        read(tmp_path / source)


def test_what_a_folder_lacks_or_leaves_out_is_reported(tmp_path, caplog):
    write(tmp_path / "part-0-of-2.jsonl", ROWS)
    (tmp_path / "more.xlsx").touch()
    assert read(tmp_path) == ROWS
    assert "only 1 of 2 shards" in caplog.text
    assert f"left out: {tmp_path / 'more.xlsx'}" in caplog.text


def test_each_shard_is_read_by_its_own_columns(tmp_path, caplog):
    rows = [{"question": "a", "answer": "1"}, {"answer": "2", "question": "b"}]
    rows.append({"problem": "c", "solution": "3"})
    for n, row in enumerate(rows):
        write(tmp_path / f"{n}.csv", [row])
    assert read(tmp_path) == rows
    assert "2.csv, line 2 has problem, solution" in caplog.text
    (tmp_path / "3.csv").write_text("no header,4\nhere,5\n")
    with pytest.raises(InputError, match=r"3\.csv, line 2 has no field that Galley reads"):
        read(tmp_path)


def test_a_file_that_changes_under_a_run_is_not_misread(tmp_path):
    rows = open_rows(str(path := write(tmp_path / "a.csv", ROWS)), validation=False)
    write(path, [{"question": "Longer than it was?", "answer": "Yes, it is."}, *ROWS[1:]])
    with pytest.raises(RunError, match="has changed while it was in use"):
        rows[5]


def test_validation_takes_every_form_of_training(checkpoint, tmp_path):
    files = [str(write(tmp_path / f"{n}.jsonl", ROWS[15 * n :][:15])) for n in range(2)]
    prompts = prompt_opener(checkpoint)
    for form in (str(tmp_path), f"{tmp_path}/*.jsonl", files, [{"source": files}]):
        (trained,), (validated,) = prompts(form, validation=form)
        assert [p.row for p in trained] == [p.row for p in validated] == ROWS
    mixture = [{"source": "addition", "weight": 3.0}, {"source": files[0]}]
    _, parts = prompts("addition", validation=mixture, sections={"validation": {"rows": 8}})
    assert list(map(len, parts)) == [6, 2]


def test_a_recipe_finds_its_globs_and_lists_from_its_own_folder(tmp_path):
    write(tmp_path / "shards/a.jsonl", ROWS)
    data = "{train: [shards/*.jsonl, addition], validation: [{source: shards}, {source: a/b}]}"
    (tmp_path / "recipe.yaml").write_text(f"extends: qwen3/tiny\ndata: {data}\n")
    assert galley.load_recipe(tmp_path / "recipe.yaml").data.local_paths == [
        ("data.train", f"{tmp_path}/shards/*.jsonl"),
        ("data.validation", f"{tmp_path}/shards"),
    ]
    with pytest.raises(InputError, match="but not both"):
        galley.load_recipe("qwen3/tiny", ["data.train=[a.jsonl, {source: b.jsonl}]"])


@pytest.mark.parametrize("pattern", ["", "/*/*.parquet"])
def test_partitioned_parquet_keeps_the_columns_in_its_folder_names(pattern, tmp_path):
    rows = [{"question": "a", "system": "Be brief / kind."}, {"question": "b", "system": None}]
    folder = tmp_path / "seed=1" / "rows"
    parquet.write_to_dataset(pyarrow.Table.from_pylist(rows), folder, partition_cols=["system"])
    assert read(f"{folder}{pattern}") == rows


def test_an_empty_json_shard_holds_no_rows(tmp_path):
    write_jsonl(tmp_path / "part-0.json", ROWS)
    (tmp_path / "part-1.json").touch()
    assert read(tmp_path) == ROWS


@pytest.mark.parametrize("column", [["a", "b"], {"0": "a", "1": "b"}])
def test_json_saved_column_by_column_is_named(column, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps({"question": column, "answer": column}))
    with pytest.raises(InputError, match="column by column"):
        read(tmp_path / "rows.json")


def test_a_number_with_latex_spaces_is_one_cell(tmp_path):
    content = "question,answer\nmany,3\\,000\\,000\n7\\,100\n"
    assert cells(tmp_path, "a.csv", content) == [("many", "3\\,000\\,000"), ("7\\", "100")]
    with pytest.raises(InputError, match="line 2 has 3 fields"):
        cells(tmp_path, "a.csv", "question,answer\nmany,3,000\n")
