"""A copied run is its own run, and a project that has moved goes on where it now is."""

import json
import shutil
from pathlib import Path

import pytest

import galley
from galley import InputError
from galley.ops.evaluate import evaluate_recipe
from galley.recipe.paths import absolute_paths
from galley.run.export import export_run
from galley.run.folder import RunFolder
from support.runs import SMALL, write_jsonl

TEMPLATE = "{% for m in messages %}mine {{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}mine assistant {% endif %}"
KEYS = [
    *SMALL,
    "model.path=model",
    "data.train=data/rows.jsonl",
    "data.chat_template=chat.jinja",
    "reward.function=score.py:judge",
    "reward.workers=1",
    "checkpoint.every=1",
    "run.steps=2",
]


def load(*overrides):
    return galley.load_recipe("qwen3/tiny", [*KEYS, *overrides])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Returns a project that was trained somewhere else, and its run's relative folder."""
    home = tmp_path_factory.mktemp("home") / "project"
    shutil.copytree(Path(__file__).parent / "formats/1/run/base", home / "model")
    (home / "data").mkdir()
    write_jsonl(home / "data/rows.jsonl", [{"prompt": f"q{n}", "answer": n} for n in range(40)])
    (home / "chat.jinja").write_text(TEMPLATE)
    (home / "measure.py").write_text("SCALE = 1\n")
    (home / "score.py").write_text(
        "from measure import SCALE\ndef judge(response, row): return SCALE * len(response) / 99\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        run = galley.train(load()).run_dir
    return home.rename(home.with_name("elsewhere")), run


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """The run in a project that has moved, with that project as the working directory."""
    monkeypatch.chdir(shutil.copytree(trained[0], tmp_path / "moved"))
    return trained[1]


def settle(run):
    """Stores the recipe as a start in the present place does."""
    with RunFolder.claim(recipe := load(), fresh=False) as folder:
        assert folder.path == run
        folder.write_recipe(recipe)


@pytest.mark.parametrize("has_location", [True, False])
@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_stored_recipe_follows_its_project(move, has_location, run, tmp_path, monkeypatch):
    settle(run)
    if not has_location:  # as in the run folders of the first release
        (run / "location.json").unlink()
    monkeypatch.chdir(tmp_path)
    new = tmp_path / "deeper/still"
    new.parent.mkdir()
    move(tmp_path / "moved", new)
    recipe = galley.load_recipe(new / run / "recipe.yaml")
    assert recipe.run.dir == str(new / run)
    assert sorted(absolute_paths(recipe.model_dump())) == [
        str(new / name) for name in ("chat.jinja", "data/rows.jsonl", "model", "score.py")
    ]
    monkeypatch.chdir(new)
    settle(run)


@pytest.mark.slow
def test_a_moved_project_resumes_and_warns_of_an_edited_module(run, capsys):
    Path("measure.py").write_text("SCALE = 2\n")
    result = galley.train(load("run.steps=3"))
    output = capsys.readouterr().out
    assert (result.run_dir, "Resuming after step 2" in output) == (run, True)
    assert "measure.py has changed" in output
    assert "score.py has changed" not in output
    assert not list(run.glob("*.kept-*"))


@pytest.mark.slow
def test_a_moved_run_is_evaluated_and_exported_with_a_template_that_is_gone(run):
    Path("chat.jinja").unlink()
    folder = RunFolder(run)
    last = json.loads(folder.metrics_file.read_text().splitlines()[-1])
    assert evaluate_recipe(folder.read_recipe(), folder)["val/reward"] == last["val/reward"]
    for step in (1, 2):
        export_run(run, Path(f"step-{step}").absolute(), step, "auto")
    for model in (run / "model", Path("step-1"), Path("step-2")):
        assert (model / "chat_template.jinja").read_text().strip() == TEMPLATE


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("data/rows.jsonl", "q7", "other", "rows compared differ"),
        ("chat.jinja", "mine", "yours", r"chat\.jinja: it is not the same"),
    ],
)
def test_inputs_that_changed_on_the_way_are_refused(file, old, new, expected, run):
    settle(run)
    Path(file).write_text(Path(file).read_text().replace(old, new))
    with pytest.raises(InputError, match=expected):
        galley.train(load("run.steps=3"))


def test_another_file_of_the_same_name_gets_another_run(run):
    shutil.copytree("data", "other")
    assert Path(load("data.train=other/rows.jsonl").run.dir) != run
    with pytest.raises(InputError, match="different recipe"):
        galley.train(load("data.train=other/rows.jsonl", f"run.dir={run}", "run.steps=3"))


def test_the_other_backend_takes_over_a_run_only_if_it_is_named(run):
    assert Path(load().run.dir) == run
    assert Path(load("trainer.backend=megatron").run.dir) != run


def test_data_that_moved_alone_may_resume(run):
    settle(run)
    Path("data").rename("other")
    recipe = load("data.train=other/rows.jsonl", f"run.dir={run}", "run.steps=3")
    with RunFolder.claim(recipe, fresh=False) as folder:
        assert folder.has_begun


@pytest.mark.slow
def test_a_copy_goes_on_under_its_own_id_and_leaves_the_original(run):
    settle(run)
    before = contents(run)
    copy = shutil.copytree(run, Path("copy"), copy_function=lambda a, b: Path(b).hardlink_to(a))
    result = galley.train(galley.load_recipe(copy / "recipe.yaml", ["run.steps=3"]))
    assert (result.run_dir, result.metrics[-1]["step"]) == (copy.resolve(), 3)
    assert contents(run) == before
    assert RunFolder(copy).record.id != RunFolder(run).record.id


@pytest.mark.parametrize("place", ["copy", "runs/copy", "runs/old/copy"])
def test_a_copy_of_a_run_without_a_location_gets_its_own_id(place, run):
    settle(run)
    (run / "location.json").unlink()
    copy = RunFolder(shutil.copytree(run, Path(place)))
    copy.write_recipe(copy.read_recipe())
    assert copy.record.id != RunFolder(run).record.id


def test_a_copy_that_shares_the_originals_checkpoints_is_refused(run):
    settle(run)
    (run / "checkpoints").rename("scratch")
    (run / "checkpoints").symlink_to(Path("scratch").resolve())
    copy = shutil.copytree(run, Path("copy"), symlinks=True)
    with pytest.raises(InputError, match="cp -rL"):
        galley.train(galley.load_recipe(copy / "recipe.yaml", ["run.steps=3"]))


def test_a_run_dir_that_is_edited_in_a_stored_recipe_counts(run):
    file = run / "recipe.yaml"
    file.write_text(file.read_text().replace(f"dir: {run}", "dir: second"))
    assert galley.load_recipe(file).run.dir == "second"
