import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import galley
from galley.journal import read_journal
from support.runs import diagnoses_of

SCRIPT = Path(__file__).parents[3] / "examples" / "quickstart_agent.py"
main = runpy.run_path(str(SCRIPT))["main"]


@pytest.fixture
def stages(monkeypatch):
    """The recipes that the script trains, without the training."""
    recipes = []

    def train(recipe, fresh):
        recipes.append(recipe)
        return SimpleNamespace(model_dir=Path(recipe.run.dir, "model").absolute(), metrics=[])

    monkeypatch.setattr(galley, "train", train)
    return recipes


def test_each_override_reaches_its_stage(stages, tmp_path):
    shared = [f"run.dir={tmp_path}", "run.seed=1", "trainer.recompute=true"]
    main([*shared, "model.path=a/b", "model.revision=v1", "run.steps=3", "rollout.top_k=5"], False)
    sft, grpo = stages
    assert (sft.run.dir, grpo.run.dir) == (f"{tmp_path}/sft", f"{tmp_path}/grpo")
    assert all(stage.run.seed == 1 and stage.trainer.recompute for stage in stages)
    assert (sft.model.path, sft.model.revision) == ("a/b", "v1")
    assert (grpo.model.path, grpo.model.revision) == (f"{tmp_path}/sft/model", None)
    assert (sft.run.steps, grpo.run.steps, grpo.rollout.top_k) == (24, 3, 5)


def test_more_steps_continue_a_run_and_another_seed_starts_one(stages):
    for overrides in ([], ["run.steps=20"], ["run.seed=1"]):
        main(overrides, False)
    folders = [stage.run.dir for stage in stages]
    assert folders[:2] == folders[2:4]
    assert len(set(folders)) == 4


def test_a_mistake_is_found_before_sft(stages):
    with pytest.raises(galley.InputError, match=r"rollout\.top_k"):
        main(["rollout.top_kk=5"], False)
    assert not stages


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_grpo_teaches_the_model_to_use_its_calculator(tmp_path):
    main([f"run.dir={tmp_path}"], False)
    before, first, *_, last = read_journal(tmp_path / "grpo" / "metrics.jsonl")
    assert last["val/accuracy"] >= max(0.8, before["val/accuracy"] + 0.3)
    assert last["train/accuracy"] >= first["train/accuracy"] + 0.3
    assert diagnoses_of(tmp_path / "sft") == diagnoses_of(tmp_path / "grpo") == []
