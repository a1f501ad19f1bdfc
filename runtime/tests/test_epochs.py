"""`run.epochs` in place of `run.steps`."""

import pytest

import galley
from galley import InputError
from galley.data.epochs import with_steps
from galley.data.stream import PromptStream
from galley.recipe.files import dump_yaml
from galley.run.survey import survey_data
from support.data import prompt_opener
from support.runs import without_timing, write_jsonl

ROWS = [{"prompt": f"q{n}", "answer": "1", "chosen": "a", "rejected": "b"} for n in range(30)]


@pytest.fixture
def resolved(checkpoint):
    def resolve(train, epochs, **keys):
        parts, _ = prompt_opener(checkpoint)(train, sections={"run": {"epochs": epochs}}, **keys)
        return with_steps(parts[0].recipe, parts).run.steps, PromptStream(parts, seed=0)

    return resolve


@pytest.mark.parametrize(("epochs", "steps"), [(1, 4), (0.01, 1), (1.6, 6), (4, 15)])
def test_the_steps_are_the_fewest_that_cover_the_epochs(epochs, steps, resolved, tmp_path):
    assert resolved(write_jsonl(tmp_path / "r.jsonl", ROWS), epochs, validation=None)[0] == steps


def test_rows_that_are_skipped_add_no_steps(resolved, tmp_path):
    rows = [*ROWS, *ROWS, *ROWS, *({"prompt": "x" * 99 + str(n)} for n in range(20)), {}]
    steps, stream = resolved(write_jsonl(tmp_path / "r.jsonl", rows), 1, max_prompt_tokens=50)
    stream.take((steps - 1) * 8)
    assert stream.epochs < 1
    stream.take(8)
    assert 1 <= stream.epochs < 1.2


def test_the_skipped_rows_of_large_data_are_estimated(resolved, tmp_path):
    rows = [{"prompt": str(n) + "x" * 99 * (n % 5 == 0)} for n in range(12_000)]
    path = write_jsonl(tmp_path / "r.jsonl", rows)
    assert 9600 <= 8 * resolved(path, 1, validation=None, max_prompt_tokens=50)[0] < 10_200


def test_an_epoch_of_a_mixture_draws_as_many_rows_as_it_holds(resolved, tmp_path):
    small, large = (
        write_jsonl(tmp_path / "s.jsonl", ROWS[:2]),
        write_jsonl(tmp_path / "l.jsonl", ROWS),
    )
    mixture = [{"source": str(small), "weight": 3.0}, {"source": str(large)}]
    steps, stream = resolved(mixture, 2, validation=None)
    stream.take(steps * 8)
    assert stream.epochs == 2


def test_steps_and_epochs_replace_each_other_but_do_not_stand_together(tmp_path):
    with pytest.raises(InputError, match="'steps' and 'epochs' both"):
        galley.load_recipe("qwen3/tiny", ["run.steps=100", "run.epochs=1"])
    recipe = galley.load_recipe("qwen3/tiny", ["run.epochs=2"])
    (path := tmp_path / "dumped.yaml").write_text(dump_yaml(recipe.model_dump(mode="json")))
    assert galley.load_recipe(path).run.epochs == 2
    run = galley.load_recipe(path, ["run.steps=7"]).run
    assert (run.steps, run.epochs) == (7, None)


def test_the_plan_gives_the_steps(tmp_path):
    keys = [f"data.train={write_jsonl(tmp_path / 'r.jsonl', ROWS)}", "algorithm.rows_per_step=9"]
    assert survey_data(galley.load_recipe("qwen3/tiny-sft", [*keys, "run.epochs=2"]))["steps"] == 6


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("tiny-dpo", marks=pytest.mark.slow),
        *(pytest.param(name, marks=pytest.mark.full) for name in ("tiny", "tiny-ppo", "tiny-sft")),
    ],
)
def test_a_run_of_epochs_is_the_run_of_their_steps_and_can_go_on(name, tmp_path, capsys):
    size = "algorithm.rows_per_step" if name[-3:] in ("dpo", "sft") else "rollout.prompts_per_step"
    keys = [f"data.train={write_jsonl(tmp_path / 'r.jsonl', ROWS)}", f"{size}=9"]

    def run(folder, length):
        overrides = [*keys, "optimizer.schedule=linear", f"run.dir={tmp_path / folder}", length]
        return without_timing(galley.train(galley.load_recipe(f"qwen3/{name}", overrides)).metrics)

    assert run("epochs", "run.epochs=1") == run("steps", "run.steps=3")
    capsys.readouterr()
    run("epochs", "run.epochs=1")
    assert "finished at step 3. A larger run.epochs" in "".join(capsys.readouterr())
    longer = run("epochs", "run.epochs=2")
    assert (longer, longer[-1]["data/epochs"]) == (run("steps", "run.steps=6"), 2)
