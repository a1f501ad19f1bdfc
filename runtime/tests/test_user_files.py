"""Galley deletes or replaces only what it wrote, and what it writes follows the umask."""

import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from galley import InputError
from galley.cli import nightly, recipes
from galley.cli.report import report
from galley.files import building, write_text
from galley.recipe.schema import Checkpoint
from galley.run import pruning
from galley.run.export import export_run
from galley.run.folder import RunFolder
from galley.run.pruning import remove_unfinished
from galley.run.written import WrittenFolder
from support.runs import small_recipe, train

RELEASED = Path(__file__).parent / "formats/1/run"
KEYS = ["checkpoint.every=1", "checkpoint.keep=5"]
WEIGHTS = "model/model.safetensors"


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    before = os.umask(0o027)
    try:
        folder = tmp_path_factory.mktemp("finished") / "run"
        return train(folder, *KEYS).run_dir
    finally:
        os.umask(before)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_every_file_and_folder_follows_the_umask(finished):
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in finished.rglob("*")}
    assert modes == {(True, 0o750), (False, 0o640)}


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize(
    "record",
    ['{"experiment": "mine"}', '{"format": 1, "id": "mine"}', "[1]", '{"format": "csv"}', "{"],
)
def test_a_folder_with_another_programs_run_json_is_not_touched(record, fresh, tmp_path):
    put(tmp_path / "mine", {"run.json": record, "recipe.yaml": "mine", "base/weights.bin": "mine"})
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"run\.json"):
        train(tmp_path / "mine", fresh=fresh)
    assert contents(tmp_path) == before


def test_added_files_stay_and_edited_ones_are_kept_when_a_run_goes_on(run):
    added = {
        "model/README.md": "card",
        "model/onnx/model.onnx": "converted",
        ".model.partial/notes": "a",
        ".model.replaced/notes": "b",
        ".recipe.yaml.partial": "c",
        "checkpoints/.step-notes/notes": "d",
        "checkpoints/step-000001/policy/notes": "e",
        "checkpoints/step-000002/policy/rank-00000.safetensors": "patched",
    }
    edited = {
        "model/tokenizer_config.json": '{"mine": 1}',
        "report.html": (run / "report.html").read_text().replace("<body>", "<body>Notes"),
        "recipe.yaml": (run / "recipe.yaml").read_text() + "# the good one\n",
    }
    put(run, added | edited)
    old_weights = (run / WEIGHTS).read_bytes()
    train(run, *KEYS, "run.steps=4", "checkpoint.keep=1")
    assert {name: (run / name).read_text() for name in added} == added
    kept = [text for name, text in contents(run).items() if text and ".kept-" in name]
    assert sorted(kept) == sorted(text.encode() for text in edited.values())
    assert (run / WEIGHTS).read_bytes() != old_weights
    assert sorted(path.name[-1] for path in run.glob("checkpoints/step-*")) == ["1", "2", "4"]


def test_a_model_without_a_record_loses_nothing(tmp_path):
    model = shutil.copytree(RELEASED, tmp_path / "run") / "model"
    put(model, {"README.md": "card"})
    for weights in ("first", "second"):
        with WrittenFolder(model).replacing() as scratch:
            shutil.copy(RELEASED / "model/config.json", scratch)
            put(scratch, {"model-00001-of-00002.safetensors": weights})
    (kept,) = model.parent.glob("model.kept-*")
    assert contents(kept) == {"model.safetensors": (RELEASED / WEIGHTS).read_bytes()}
    assert (model / "README.md").read_text() == "card"
    assert (model / "model-00001-of-00002.safetensors").read_text() == "second"


def test_a_link_in_place_of_the_model_is_not_written_through(run, tmp_path):
    (run / "model").rename(tmp_path / "published")
    (run / "model").symlink_to("../published")
    before = contents(tmp_path / "published")
    with WrittenFolder(run / "model").replacing() as scratch:
        put(scratch, {"model.safetensors": "new"})
    assert contents(tmp_path / "published") == before == contents(next(run.glob("model.kept-*")))
    assert (run / WEIGHTS).read_text() == "new"


def test_after_a_failed_start_only_galleys_own_base_is_deleted(tmp_path):
    recipe = small_recipe(tmp_path)
    with RunFolder.claim(recipe, fresh=False):
        put(tmp_path, {"base/config.json": "{}", "base/model.safetensors": "random"})
    put(tmp_path, {"base/config.json": "edited", "base/notes": "mine"})
    with RunFolder.claim(recipe, fresh=False):
        assert not (tmp_path / "base").exists()
    (kept,) = tmp_path.glob("base.kept-*")
    assert contents(kept) == {"config.json": b"edited", "notes": b"mine"}


def test_fresh_does_not_rename_the_folder_of_its_own_inputs(run):
    with pytest.raises(InputError, match="--fresh would rename that folder"):
        train(run, f"model.path={run / 'model'}", fresh=True)
    assert list(run.parent.iterdir()) == [run]


def test_only_galleys_unfinished_checkpoints_are_cleared(tmp_path):
    ours = [".step-000001.partial", ".step-000002.old", ".step-000003.0123456789ab.partial"]
    put(tmp_path, {f"{name}/file": "" for name in (*ours, ".step-000004.notes")})
    remove_unfinished(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".step-000004.notes"]


def test_a_checkpoint_that_was_made_read_only_is_not_pruned(run):
    (run / "checkpoints/step-000001/state.json").chmod(0o440)
    pruning.Pruner(run / "checkpoints", Checkpoint(every=1, keep=1)).remove_old()
    assert sorted(path.name[-1] for path in run.glob("checkpoints/*")) == ["1", "3"]


def test_pruning_does_not_read_an_untouched_checkpoint(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(pruning, "file_digests", lambda paths: read.extend(paths) or paths)
    train(tmp_path, "checkpoint={every: 1, keep: 1}")
    assert (read, len(list(tmp_path.glob("checkpoints/*")))) == ([], 1)


def test_a_new_folder_or_file_replaces_nothing_else(tmp_path):
    mine = {".out.partial/a": "a", ".out.replaced/b": "b", ".file.partial": "c"}
    put(tmp_path, mine)
    (tmp_path / "out").mkdir(0o700)
    with building(tmp_path / "out") as scratch:
        put(scratch, {"config.json": "new"})
    write_text(tmp_path / "file", "new")
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o700
    with pytest.raises(InputError, match="does not replace"), building(tmp_path / "out") as scratch:
        put(scratch, {"config.json": "newer"})
    found = {name: text.decode() for name, text in contents(tmp_path).items() if text}
    assert found == mine | {"out/config.json": "new", "file": "new"}


@pytest.mark.parametrize(
    "name", ["report.html", pytest.param("curves.png", marks=pytest.mark.full)]
)
def test_a_report_replaces_only_a_report(name, finished, tmp_path):
    for _ in range(2):
        report([finished], tmp_path / name)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="not a report as Galley wrote it"):
        report([finished], tmp_path / name)
    assert (tmp_path / name).read_text() == "mine"


def test_a_report_without_a_checksum_is_kept_since_it_may_hold_edits(finished, tmp_path):
    page = (finished / "report.html").read_text().rpartition("\n<!-- sha256")[0]
    put(tmp_path, {"report.html": (edited := page.replace("<body>", "<body>Notes"))})
    for _ in range(2):
        report([finished], tmp_path / "report.html")
    assert [path.read_text() for path in tmp_path.glob("report.kept-*.html")] == [edited]


@pytest.mark.parametrize("name", ["summary.md", "junit.xml"])
def test_nightly_replaces_only_its_own_results(name, tmp_path):
    def dry_run():
        nightly.run(family="smollm2", dry_run=True, out=tmp_path)

    dry_run()
    dry_run()
    text = (tmp_path / name).read_text() + "My notes\n"
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="not as Galley wrote it"):
        dry_run()
    assert (tmp_path / name).read_text() == text


def test_nightly_refuses_a_record_that_it_could_not_write_before_it_runs(tmp_path):
    with pytest.raises(InputError, match="no such folder"):
        nightly.run(family="smollm2", rehearse=True, out=tmp_path, record=tmp_path / "no/r.json")


def test_a_minimized_recipe_keeps_its_mode(tmp_path):
    put(tmp_path, {"r.yaml": "extends: qwen3/tiny\nrun: {seed: 0}\n"})
    (tmp_path / "r.yaml").chmod(0o600)
    recipes.minimize([str(tmp_path / "r.yaml")])
    assert "seed" not in (tmp_path / "r.yaml").read_text()
    assert stat.S_IMODE((tmp_path / "r.yaml").stat().st_mode) == 0o600


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize(
    ("file", "damage", "is_recorded"),
    [
        (WEIGHTS, truncate, True),
        pytest.param(WEIGHTS, truncate, False, marks=pytest.mark.full),
        pytest.param("model/tokenizer.json", truncate, True, marks=pytest.mark.full),
        pytest.param("model/chat_template.jinja", Path.unlink, True, marks=pytest.mark.full),
    ],
)
def test_a_damaged_model_is_exported_again(file, damage, is_recorded, run, finished):
    damage(run / file)
    if not is_recorded:
        (run / "written.json").unlink()
    export_run(run, run.parent / "out", None, "auto")
    exported = load_file(run.parent / "out/model.safetensors")
    torch.testing.assert_close(exported, load_file(finished / WEIGHTS), rtol=0, atol=0)
    train(run, *KEYS)
    assert contents(run / "model") == contents(finished / "model")


def test_a_read_only_run_is_refused_in_plain_words(run, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: path != run)  # root may write anywhere
    with pytest.raises(InputError, match="is read-only"):
        train(run, *KEYS, "run.steps=4")
