"""Revisions and splits, with the real Hub clients and a mock Hub on loopback."""

import json
import shutil
import subprocess
import sys

import datasets
import huggingface_hub
import pytest
from typer.testing import CliRunner

import galley
from galley.cli import app
from galley.data.sources import open_rows
from galley.errors import InputError
from galley.model.locate import model_config
from galley.model.source import SourceModel
from galley.run.export import export_run
from galley.run.folder import with_recorded_commits
from galley.run.survey import survey_data
from support.hub import dataset_files, mock_hub
from support.runs import SMALL, cli, small_recipe, train, without_timing

MIXTURE = "data.train=[{source: owner/sums}, {source: 'owner/more.v2:a@test'}, {source: addition}]"


def load(*overrides, recipe="qwen3/tiny"):
    return galley.load_recipe(recipe, overrides)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.path=.", "model.revision=v1"], "no effect on the local folder"),
        (["data.revision=v1"], "no effect on files and built-in tasks"),
        (["data.train=data/rows.jsonl", "data.revision=v1"], "no effect on files"),
        ([MIXTURE, "data.revision=v1"], r"names 2 Hub datasets.*write \{owner/sums: v1\}"),
        (["data.validation=owner/sums", "data.revision=v1"], r"write \{owner/sums: v1\}"),
        ([MIXTURE, "data.revision={owner/sum: v1}"], "no effect on owner/sum: .* owner/sums"),
        (["data.train=owner/sums", "data.revision=1.0"], "data.revision: should be a valid string"),
    ],
)
def test_a_revision_that_would_do_nothing_or_is_ambiguous_is_refused(overrides, expected):
    with pytest.raises(InputError, match=expected):
        load(*overrides)


def test_a_data_revision_belongs_to_a_repository():
    one = ["data.train=owner/sums:main", "data.revision=v1"]
    assert load(*one, "data.validation=owner/sums@test").data.revisions == {"owner/sums": "v1"}
    assert load(*one, "data.validation=owner/exam").data.revisions == {
        "owner/sums": "v1",
        "owner/exam": None,
    }
    by_name = "data.revision={owner/more.v2: v2, owner/exam: v3}"
    assert load(MIXTURE, "data.validation=owner/exam", by_name).data.revisions == {
        "owner/sums": None,
        "owner/more.v2": "v2",
        "owner/exam": "v3",
    }


def test_an_inherited_revision_lasts_as_long_as_its_repository(tmp_path):
    file = tmp_path / "pinned.yaml"
    file.write_text("model: {path: owner/m, revision: v1}\ndata: {train: owner/a, revision: v2}")
    same = load("model.path=owner/m", "data.train=owner/a@train[:9]", recipe=file)
    assert (same.model.revision, same.data.revision) == ("v1", "v2")
    other = load("model.path=owner/n", "data.train=addition", recipe=file)
    assert (other.model.revision, other.data.revision) == (None, None)

    file.write_text(
        "model: {path: owner/m}\n"
        "data: {train: owner/a, validation: owner/b.1, revision: {owner/a: v1, owner/b.1: v2}}"
    )
    assert load("data.validation=holdout", recipe=file).data.revision == {"owner/a": "v1"}


def test_default_run_folders_keep_their_released_names(tmp_path):
    file = tmp_path / "part.yaml"
    file.write_text("model: {path: owner/m}")
    assert load("data.train=owner/sums", "model.path=owner/m").run.dir == "runs/qwen3-tiny-223cc5"
    assert load("data.train=owner/sums", recipe=file).run.dir == "runs/part-009337"
    assert load("model.revision=v1").run.dir != load().run.dir


def sums(count, start=0):
    return [{"prompt": f"{n} + 1", "answer": str(n + 1)} for n in range(start, start + count)]


def read(source, revision=None, validation=False):
    rows = open_rows(source, validation=validation, revisions={"owner/sums": revision})
    return [rows[index] for index in range(len(rows))]


def galley_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Points both clients at a mock Hub and an empty cache, here and in child processes."""
    with mock_hub() as server:
        home, constants, config = tmp_path / "cache", huggingface_hub.constants, datasets.config
        for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(home))
        # The clients read those variables when they were imported.
        for module, endpoint, templates in (
            (constants, "ENDPOINT", ["HUGGINGFACE_CO_URL_TEMPLATE"]),
            (config, "HF_ENDPOINT", ["HUB_DATASETS_URL"]),
        ):
            old = getattr(module, endpoint)
            for name in (endpoint, *templates):
                monkeypatch.setattr(module, name, getattr(module, name).replace(old, server.url))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        monkeypatch.setattr(config, "HF_DATASETS_CACHE", home / "datasets")
        monkeypatch.setattr(config, "DOWNLOADED_DATASETS_PATH", home / "datasets/downloads")
        yield server


@pytest.fixture
def go_offline(monkeypatch):
    def switch():
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    return switch


@pytest.fixture
def upstream(hub, checkpoint):
    """Pushes a model and a dataset, tagged v1. Returns their commits, and what moves both mains."""
    model = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    commits = [
        hub.push("owner/model", model, "v1"),
        hub.push("owner/sums", dataset_files(train=sums(30), test=sums(4, 50)), "v1"),
    ]

    def move_on():
        config = json.loads(model["config.json"]) | {"rms_norm_eps": 0.5}
        changes = {"config.json": json.dumps(config).encode(), "LICENSE": b"New terms"}
        hub.push("owner/model", model | changes)
        hub.push("owner/sums", dataset_files(train=sums(40, 100), test=sums(6, 200)))

    return commits, move_on


FROM_THE_HUB = ["model.path=owner/model", "data.train=owner/sums", "data.validation=owner/sums"]


@pytest.mark.parametrize(
    ("source", "validation", "expected", "downloaded"),
    [
        ("owner/sums", False, sums(9), ["train"]),
        ("owner/sums:default", True, sums(3, 50), ["test"]),
        ("owner/sums@train_1M[:2]", False, sums(2, 20), ["train_1M"]),
        ("owner/sums@train[-1:]+test", False, sums(1, 8) + sums(3, 50), ["test", "train"]),
        (
            "owner/sums@all",
            False,
            sums(9) + sums(5, 20) + sums(3, 50),
            ["test", "train", "train_1M"],
        ),
    ],
)
def test_only_the_named_splits_are_downloaded(source, validation, expected, downloaded, hub):
    hub.push("owner/sums", dataset_files(train=sums(9), train_1M=sums(5, 20), test=sums(3, 50)))
    assert read(source, validation=validation) == expected
    files = sorted(path for path in hub.downloads if path != "README.md")
    assert files == [f"data/{split}-00000-of-00001.parquet" for split in downloaded]


def test_a_misspelt_split_is_named_before_any_rows_are_downloaded(hub):
    hub.push("owner/sums", dataset_files(train=sums(9), test=sums(3)))
    with pytest.raises(InputError, match=r"no split 'trian'. Did you mean 'train'"):
        read("owner/sums@trian[:5]")
    assert hub.downloads == ["README.md"]


def test_a_dataset_without_a_card_opens_by_split_and_offline(hub, go_offline):
    splits = {"train": sums(9), "validation": sums(2, 20), "test": sums(3, 50)}
    lines = {name: "\n".join(map(json.dumps, rows)) for name, rows in splits.items()}
    hub.push("owner/sums", {f"{name}.jsonl": text.encode() for name, text in lines.items()})
    assert read("owner/sums", validation=True) == sums(2, 20)
    assert hub.downloads == ["validation.jsonl"]
    go_offline()
    assert read("owner/sums", validation=True) == sums(2, 20)


def test_offline_a_revision_is_itself_and_not_the_newest_in_the_cache(hub, go_offline):
    first = hub.push("owner/sums", dataset_files(train=sums(3)), "v1")
    assert read("owner/sums", "v1") == sums(3)
    unseen = hub.push("owner/sums", dataset_files(train=sums(4, 10)))
    hub.push("owner/sums", dataset_files(train=sums(5, 20)))
    assert read("owner/sums") == sums(5, 20)
    go_offline()
    assert read("owner/sums", "v1") == read("owner/sums", first) == sums(3)
    assert read("owner/sums@train[:2]") == sums(2, 20)
    with pytest.raises(InputError, match=f"did not supply the dataset .* {unseen}"):
        read("owner/sums", unseen)


def test_the_cache_is_shared_with_a_plain_load_dataset(hub, go_offline):
    first = hub.push("owner/sums", dataset_files(train=sums(1)))
    hub.push("owner/sums", dataset_files(train=sums(3), test=sums(2, 50)), "v2")
    assert read("owner/sums") == sums(3)
    assert set(datasets.load_dataset("owner/sums", revision="v2")) == {"train", "test"}
    go_offline()
    assert read("owner/sums", validation=True) == sums(2, 50)
    with pytest.raises(InputError, match="did not supply the dataset"):
        read("owner/sums", first)


@pytest.mark.parametrize("code", ["GatedRepo", "Forbidden"])
def test_the_reason_for_a_refusal_reaches_the_user(code, hub, upstream):
    reason = "Accept the licence on the repository's page."
    hub.refusals = dict.fromkeys(["owner/model", "owner/sums"], (403, code, reason))
    with pytest.raises(InputError, match=reason):
        SourceModel.open("owner/model")
    with pytest.raises(InputError, match=reason):
        read("owner/sums")


def test_a_mirror_whose_record_is_stale_supplies_the_model_that_it_serves(hub, upstream):
    hub.stale_commit = "f" * 40
    assert SourceModel.open("owner/model").folder.name == hub.refs["owner/model"]["main"]


def test_an_unknown_revision_is_named(hub, upstream):
    with pytest.raises(InputError, match=r"(?s)'owner/model' at the revision v9 .* Not Found"):
        SourceModel.open("owner/model", "v9")
    with pytest.raises(InputError, match=r"(?s)'owner/sums' at the revision v9: .* Not Found"):
        read("owner/sums", "v9")


def test_a_published_config_gives_way_to_a_revision(hub):
    hub.push("Qwen/Qwen3-0.6B", {"config.json": b'{"hidden_size": 7}'}, "v1")
    assert model_config("Qwen/Qwen3-0.6B")["hidden_size"] == 1024
    assert model_config("Qwen/Qwen3-0.6B", "v1")["hidden_size"] == 7


@pytest.mark.parametrize("weights", ["random", "cut"])
def test_trim_takes_a_revision(weights, upstream, tmp_path, checkpoint):
    upstream[1]()
    options = ["--layers", 1, "--weights", weights, "--revision", "v1", "--out"]
    galley_command("trim", "owner/model", *options, tmp_path / "small")
    assert model_config(str(tmp_path / "small"))["rms_norm_eps"] == 1e-6
    with pytest.raises(InputError, match="no effect on the local folder"):
        galley_command("trim", checkpoint, *options, tmp_path / "other")


@pytest.mark.slow
def test_a_run_keeps_to_its_commits_when_main_moves(upstream, tmp_path, go_offline):
    (commits, move_on), run = upstream, tmp_path / "run"
    unbroken = train(tmp_path / "unbroken", *FROM_THE_HUB, "run.steps=4")
    train(run, *FROM_THE_HUB, "run.steps=2")
    assert [
        pin["commit"] for pin in json.loads((run / "inputs.json").read_text())["hub"]
    ] == commits
    move_on()
    # Another run takes the new main, which so becomes the newest in both caches.
    assert survey_data(small_recipe(tmp_path / "new", *FROM_THE_HUB))["training rows"] == 40
    SourceModel.open("owner/model")

    train(run, *FROM_THE_HUB, "run.steps=3")
    assert survey_data(small_recipe(run, *FROM_THE_HUB))["training rows"] == 30
    for named in ([run], ["qwen3/tiny", *SMALL, *FROM_THE_HUB, f"run.dir={run}"]):
        assert json.loads(galley_command("eval", *named, "--json"))["val/rows"] == 4
    assert json.loads(galley_command("eval", run, "data.revision=main", "--json"))["val/rows"] == 6
    export_run(run, tmp_path / "out", 2, "auto")
    assert model_config(str(tmp_path / "out"))["rms_norm_eps"] == 1e-6

    for key, commit in zip(("model.revision", "data.revision"), commits, strict=True):
        with pytest.raises(InputError, match=f"started from the commit {commit} .* Set {key}"):
            train(run, *FROM_THE_HUB, f"{key}=main")
    go_offline()
    resumed = train(run, *FROM_THE_HUB, f"model.revision={commits[0]}", "run.steps=4")
    assert without_timing(resumed.metrics) == without_timing(unbroken.metrics)
    assert with_recorded_commits(small_recipe(run, *FROM_THE_HUB)).model.revision == commits[0]


@pytest.mark.full
def test_a_run_that_recorded_no_commits_resumes_and_can_be_given_them(upstream, tmp_path):
    (commits, move_on), run = upstream, tmp_path / "run"
    train(run, *FROM_THE_HUB, "run.steps=1")
    inputs, recipe = json.loads((run / "inputs.json").read_text()), run / "recipe.yaml"
    del inputs["hub"]
    (run / "inputs.json").write_text(json.dumps(inputs))
    lines = recipe.read_text().splitlines(keepends=True)
    recipe.write_text("".join(line for line in lines if "revision:" not in line))
    assert train(shutil.copytree(run, tmp_path / "copy"), *FROM_THE_HUB).metrics[-1]["step"] == 3

    move_on()
    with pytest.raises(InputError, match=r"recorded no Hub commits.* set model.revision"):
        train(run, *FROM_THE_HUB)
    pinned = [*FROM_THE_HUB, "model.revision=v1", "data.revision=v1"]
    with pytest.raises(InputError, match="a different recipe"):  # finished, so nothing is compared
        train(run, *pinned, "run.steps=1")
    assert train(run, *pinned).metrics[-1]["step"] == 3
    assert [
        pin["commit"] for pin in json.loads((run / "inputs.json").read_text())["hub"]
    ] == commits


@pytest.mark.full
def test_a_run_from_a_mirror_resumes_when_the_mirror_is_gone(hub, upstream, tmp_path):
    (commits, move_on), run = upstream, tmp_path / "run"
    move_on()
    keys = [*SMALL, *FROM_THE_HUB, "model.revision=v1", "data.revision=v1", f"run.dir={run}"]
    command = ["train", "qwen3/tiny", *keys, "model.trim={layers: 1, weights: cut}"]
    first = cli(*command, "run.steps=1")
    assert first.returncode == 0, first.stderr
    assert model_config(str(run / "base"))["rms_norm_eps"] == 1e-6
    hub.shutdown()
    hub.server_close()
    second = cli(*command, "run.steps=2")
    assert "Resuming after step 1" in second.stdout, second.stderr
    assert [
        pin["commit"] for pin in json.loads((run / "inputs.json").read_text())["hub"]
    ] == commits


@pytest.mark.full
def test_a_built_in_task_needs_no_data_library_and_no_hub(hub, tmp_path):
    keys = [*SMALL, "reward.function=exact_match", "run.steps=1", f"run.dir={tmp_path / 'run'}"]
    script = (
        "import sys; sys.modules.update(datasets=None, pyarrow=None, math_verify=None);"
        "import galley.cli; galley.cli.main()"
    )
    command = [sys.executable, "-c", script, "train", "qwen3/tiny", *keys]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
