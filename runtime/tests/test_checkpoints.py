"""What a run folder survives, and what it refuses."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import galley
from benchmarks.weight_traffic import traffic_ratios
from galley import InputError
from galley.run import checkpoints
from galley.run.export import export_run
from galley.run.folder import RunFolder
from support.models import save_model
from support.runs import REWARDS, exported, train, without_timing, write_jsonl
from support.sessions import around_grpo

FIXTURE = Path(__file__).parent / "formats/1"
NEWEST = "checkpoints/step-000003"
EACH_STEP = "checkpoint.every=1"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


def rename_a_tensor(path):
    path.write_bytes(path.read_bytes().replace(b"weight/model.norm", b"weight/model.form", 1))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A run of 3 steps, and the same after a fourth."""
    folder = tmp_path_factory.mktemp("runs")
    train(folder / "short", EACH_STEP)
    shutil.copytree(folder / "short", folder / "long")
    return folder / "short", train(folder / "long", EACH_STEP, "run.steps=4")


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken[0], tmp_path / "run")


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("policy/rank-00000.safetensors", flip_a_bit),
        ("policy/rank-00000.safetensors", Path.unlink),
        ("policy/rank-00000.safetensors", rename_a_tensor),
        ("state.json", lambda p: p.write_text(p.read_text().replace('n": 12', 'n": 13'))),
        ("state.json", lambda path: path.write_text("[")),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(
    file, damage, run, unbroken, capsys
):
    damage(run / NEWEST / file)
    resumed = train(run, EACH_STEP, "run.steps=4")
    output = capsys.readouterr().out
    assert f"step-000003 is damaged: {file}" in output
    assert "Resuming after step 2" in output
    torch.testing.assert_close(exported(resumed), exported(unbroken[1]), rtol=0, atol=0)
    assert len(list(run.glob("checkpoints/damaged-step-000003-*"))) == 1


def test_with_every_checkpoint_damaged_nothing_is_touched(run):
    for file in run.glob("checkpoints/*/policy/*"):
        flip_a_bit(file)
    before = {path: path.read_bytes() for path in run.rglob("*.*") if path.is_file()}
    with pytest.raises(
        InputError, match=r"(?s)step-000003 is damaged.*step-000002 is damaged.*--fresh"
    ):
        train(run, "run.steps=4")
    assert {path: path.read_bytes() for path in before} == before


def test_a_newer_checkpoint_is_refused_and_not_passed_over(run):
    state = json.loads((run / NEWEST / "state.json").read_text()) | {"format": 3}
    del state["checksum"]
    (run / NEWEST / "state.json").write_text(
        json.dumps(state | {"checksum": checkpoints._checksum(state)})
    )
    with pytest.raises(InputError, match="has format 3, and this Galley reads up to 2"):
        train(run, "run.steps=4")


def test_the_best_step_is_kept_beside_the_newest(tmp_path, monkeypatch):
    rewards = [0.0, 0.2, 0.9, 0.9, 0.1, 0.3]

    def scripted(step, validate):
        validate()
        return {"val/reward": rewards[step]}

    around_grpo(monkeypatch, scripted, "validate")
    keys = ["checkpoint={every: 3, keep: 1, keep_best: true}", "validation.every=1"]
    for steps in (3, 5):
        train(tmp_path, *keys, f"run.steps={steps}")
    assert list(checkpoints.saved_checkpoints(tmp_path / "checkpoints")) == [2, 5]


def test_changed_rows_are_refused_and_new_line_ends_are_not(tmp_path):
    rows = [{"prompt": f"q{n}", "answer": n} for n in range(20)]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)

    def go_on(steps):
        return train(tmp_path / "run", f"data.train={file}", f"run.steps={steps}")

    go_on(1)
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    go_on(2)
    write_jsonl(file, rows[1:])
    with pytest.raises(InputError, match="it had 20 rows, and has 19"):
        go_on(3)
    write_jsonl(file, [*rows[:6], {"prompt": "q6", "answer": 0}, *rows[7:]])
    with pytest.raises(InputError, match=r"1 of 20 rows compared differ, first .*line 7"):
        go_on(3)
    write_jsonl(file, rows)
    assert go_on(3).metrics[-1]["step"] == 3


def test_a_row_between_the_sampled_ones_of_a_large_file_counts_too(tmp_path):
    rows = [{"prompt": f"q{n}"} for n in range(10_500)]
    keys = [f"data.train={write_jsonl(tmp_path / 'rows.jsonl', rows)}"]
    train(tmp_path / "run", *keys, "run.steps=1")
    write_jsonl(tmp_path / "rows.jsonl", [*rows[:5], {"prompt": "other"}, *rows[6:]])
    with pytest.raises(InputError, match="its bytes differ"):
        train(tmp_path / "run", *keys)


def test_the_reference_cannot_become_another_model(tmp_path):
    keys = [f"model.path={save_model(tmp_path / 'model')}", "algorithm.kl_coef=0.1"]
    trained = train(tmp_path / "run", *keys, "run.steps=1").model_dir
    shutil.copy(trained / "model.safetensors", tmp_path / "model")
    with pytest.raises(InputError, match="it holds other weights"):
        train(tmp_path / "run", *keys)


def test_another_chat_template_is_refused(run):
    (run / "base/chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(InputError, match=r"chat_template\.jinja: it is not the same"):
        train(run, "run.steps=4")


def test_a_dpo_run_that_starts_again_scores_its_reference_again(tmp_path):
    keys = [f"model.path={save_model(tmp_path / 'model')}", f"run.dir={tmp_path / 'run'}"]
    keys += ["run.steps=1", "validation.rows=4", "algorithm.rows_per_step=2"]
    with pytest.raises(galley.RunError, match="before the first step"):
        galley.train(galley.load_recipe("qwen3/tiny-dpo", [*keys, "run.max_minutes=1e-9"]))
    save_model(tmp_path / "model", intermediate_size=64)
    first = galley.train(galley.load_recipe("qwen3/tiny-dpo", keys)).metrics[0]
    assert first["val/margin"] == pytest.approx(0, abs=1e-5)


def test_a_file_that_cannot_be_read_now_is_not_taken_for_damage(run):
    file = run / NEWEST / "policy/rank-00000.safetensors"
    file.unlink()
    file.mkdir()
    with pytest.raises(InputError, match="cannot be read now"):
        train(run, "run.steps=4")
    assert (run / NEWEST).exists()


def test_an_oversampling_run_resumes_on_the_same_rows(tmp_path):
    keys = ["algorithm.dynamic_sampling={}", REWARDS + "varied_for_even_rows"]
    train(tmp_path / "resumed", *keys, "run.steps=2")
    resumed, whole = (train(tmp_path / name, *keys) for name in ("resumed", "whole"))
    assert whole.metrics[1]["train/sampled_groups"] > 4
    assert without_timing(resumed.metrics) == without_timing(whole.metrics)


def test_megatron_saves_no_pickle_and_keeps_embeddings_tied(tmp_path, monkeypatch):
    layout = ["trainer.backend=megatron", "trainer.pp=2", "cluster.devices_per_node=2"]
    train(tmp_path / "run", *layout, "run.steps=1")
    result = train(tmp_path / "run", *layout)
    assert max(step["train/max_logprob_error"] for step in result.metrics[1:]) < 2e-5
    files = {path.suffix for path in (tmp_path / "run/checkpoints").rglob("*") if path.is_file()}
    assert files == {".json", ".safetensors"}
    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, None)
    export_run(tmp_path / "run", tmp_path / "out", None, "float32")
    again = load_file(tmp_path / "out/model.safetensors")
    assert "lm_head.weight" not in again
    torch.testing.assert_close(again, exported(result), rtol=0, atol=0)


def test_only_a_run_from_before_ignored_columns_may_resume_with_them(tmp_path):
    run = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    recipe = galley.load_recipe(run / "recipe.yaml", ["data.columns.ignore=[tools]"])
    with RunFolder.claim(recipe, fresh=False) as folder:
        folder.write_recipe(recipe)
    with pytest.raises(InputError, match=r"data\.columns\.ignore: \['tools'\] -> \['images'\]"):
        galley.train(galley.load_recipe(run / "recipe.yaml", ["data.columns.ignore=[images]"]))


@pytest.mark.parametrize("layout", ["{}", pytest.param("{tp: 2}", marks=pytest.mark.full)])
def test_a_run_folder_of_format_1_resumes(layout, tmp_path):
    """The folder is never made again: later versions must go on from it as this one did."""
    run = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    keys = [
        f"run.dir={run}",
        "run.steps=4",
        f"trainer={layout}",
        f"cluster.devices_per_node={2 if 'tp' in layout else 1}",
    ]
    steps = galley.train(galley.load_recipe(run / "recipe.yaml", keys)).metrics
    expected = json.loads((FIXTURE / "expected.json").read_text())
    assert [step["step"] for step in steps] == [0, 1, 2, 3, 4]
    for step, figures in zip(steps[3:], expected, strict=True):
        assert {name: step[name] for name in figures} == pytest.approx(figures, rel=1e-3)


def test_a_checkpoint_of_format_2_resumes(tmp_path, capsys):
    """Four Megatron ranks at TP2 wrote it as the next step of the run above. It too is kept."""
    run = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    shutil.copytree(FIXTURE.with_name("2") / "step-000003", run / NEWEST)
    keys = [f"run.dir={run}", "run.steps=4", "trainer={backend: fsdp, pp: 1}"]
    keys.append("cluster.devices_per_node=1")
    step = galley.train(galley.load_recipe(run / "recipe.yaml", keys)).metrics[-1]
    assert "Resuming after step 3" in capsys.readouterr().out
    expected = json.loads((FIXTURE / "expected.json").read_text())[-1]
    assert {name: step[name] for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.full
def test_saves_resumes_and_syncs_move_little_more_than_they_must():
    for ranks in (8, 16):
        ratios = traffic_ratios(ranks)
        assert ratios["save"] < 0.01
        assert 1 <= ratios["resume"] < 1.1
        assert 0.5 < ratios["sync"] < 1
