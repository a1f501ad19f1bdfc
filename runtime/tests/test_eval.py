"""`galley eval`: which model it takes, what it keeps, and how it compares two results."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import galley
from galley.cli import app
from galley.errors import InputError
from galley.ops.evaluation import Evaluation, SetSettings, write_evaluation
from galley.ops.report.history import read_histories
from galley.run.progress_lines import validation_lines
from support.runs import REWARDS, small_recipe, train, write_jsonl

slow, with_runs = pytest.mark.slow, pytest.mark.xdist_group("evaluated runs")
KEYS = ["validation.samples=3", "validation.every=1", "checkpoint.every=1", "checkpoint.keep=3"]
KEYS += ["optimizer.lr=0.02", "logging.samples=all"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def evaluate(*arguments):
    return json.loads(command("eval", *arguments, "--json").stdout)


def validated(step):
    return {key: value for key, value in step.items() if key.startswith("val/")} | {"val/rows": 8}


def lines_of(folder):
    return list(map(json.loads, Path(folder, "samples.jsonl").read_text().splitlines()))


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "full", f"model.path={checkpoint}", *KEYS)


@slow
@with_runs
def test_each_step_repeats_the_runs_own_validation_and_keeps_every_answer(run):
    assert len({step["val/reward"] for step in run.metrics}) == 4
    before = sorted(run.run_dir.rglob("*"))
    for step, flags in ((0, ["--step=0"]), (2, ["--step=2"]), (3, [])):
        assert evaluate(run.run_dir, *flags) == validated(run.metrics[step])
        answers = [a for a in lines_of(run.run_dir) if (a["step"], a["split"]) == (step, "val")]
        assert lines_of(f"evals/full-step-{step}") == answers
        assert len(answers) == 24
    assert sorted(run.run_dir.rglob("*")) == before
    files = {path.name for path in Path("evals/full-step-2").iterdir()}
    assert files == {"result.json", "samples.jsonl", "metrics.jsonl"}

    text = command("eval", run.run_dir).stdout
    assert "8 prompts x 3 samples, temperature 1" in text
    assert f"pass@3    {run.metrics[3]['val/pass@3']:7.1%}" in text
    assert text.endswith("evals/full-step-3-2\n")
    (compared,) = evaluate("--compare", "evals/full-step-0", "evals/full-step-3")["sets"]
    change = run.metrics[3]["val/reward"] - run.metrics[0]["val/reward"]
    assert compared["metrics"]["reward"]["difference"] == pytest.approx(change)
    command("report", "evals/full-step-0", "evals/full-step-3")


@slow
@with_runs
def test_another_model_is_evaluated_on_a_runs_data_or_with_no_recipe(run, checkpoint):
    assert evaluate(run.run_dir, "--model", checkpoint) == validated(run.metrics[0])
    keys = ["data.validation=first_digit", "reward.function=hashed", "rollout.max_new_tokens=5"]
    keys += ["validation.rows=8", "validation.samples=3"]
    assert evaluate("--model", run.model_dir, *keys) == validated(run.metrics[3])
    assert Path("evals/full-model/result.json").is_file()
    assert "use --model" in command("eval", run.run_dir, f"model.path={checkpoint}").stderr


@slow
@with_runs
def test_an_unfinished_run_gives_its_newest_checkpoint(run):
    shutil.copytree(run.run_dir, "copy", ignore=shutil.ignore_patterns("model", "step-*3"))
    assert evaluate("copy") == validated(run.metrics[2])


@slow
@with_runs
def test_a_wrong_choice_is_explained_and_leaves_nothing(run, tmp_path):
    for arguments, message in (
        ([run.run_dir, "--step=9"], "Saved steps: 1, 2, 3"),
        (["qwen3/tiny", "--step=1"], "needs a run folder"),
        ([run.run_dir, "--step=1", "--model", run.model_dir], "neither --model nor"),
        ([run.run_dir, "--model", run.model_dir, "model.revision=abc"], "no effect on the local"),
        ([run.run_dir, "--model", run.model_dir, "lora.rank=2"], "take the place of"),
        ([run.run_dir, "--adapter=./absent"], "absent"),
        ([run.run_dir, "--out", run.run_dir], "not empty"),
        ([run.model_dir], "is a model, not a recipe"),
        (["--model", run.model_dir], "both --model and data.validation"),
        (["qwen3/tiny-dpo", "--model", run.model_dir], "algorithm.name=grpo"),
        (["--compare", run.run_dir, run.run_dir], "has no result.json"),
        (["qwen3/tiny", "--compare", "a", "b"], "no other argument"),
    ):
        with pytest.raises(InputError, match=message):
            command("eval", *arguments)
    assert not list(tmp_path.iterdir())


@slow
def test_an_adapter_gives_what_its_run_gave(checkpoint, tmp_path):
    run = train(tmp_path / "run", f"model.path={checkpoint}", "lora.rank=2", *KEYS)
    first, last = validated(run.metrics[0]), validated(run.metrics[3])
    assert evaluate("run", "--adapter=run/adapter") == last != first
    assert evaluate("run", "--step=2") == validated(run.metrics[2]) != last
    assert evaluate("run", "--model", checkpoint) == first


@slow
def test_a_run_on_rows_from_python_is_evaluated_on_a_file_and_trained_rows_are_named(caplog):
    rows = [{"prompt": f"q{n}"} for n in range(200)]
    file = write_jsonl(Path("rows.jsonl"), rows)
    galley.train(small_recipe("passed", "run.steps=1"), data=rows)
    with pytest.raises(InputError, match="passes as data="):
        evaluate("passed")
    assert evaluate("passed", f"data.validation={file}")["val/rows"] == 8

    train("filed", "run.steps=1", f"data.train={file}")
    assert evaluate("filed", "validation.rows=20")["val/rows"] == 20
    assert "held out at most 8 rows" in caplog.text


@slow
def test_the_sampling_keys_of_rollout_apply_when_the_command_line_gives_them():
    keys = ["rollout.samples_per_prompt=4", "rollout.top_k=50", "rollout.temperature=5"]
    result = command("eval", "qwen3/tiny", "validation.rows=3", *keys)
    assert "3 prompts x 4 samples, temperature 5, top-k 50" in result.stdout
    assert "rollout.top_k is taken as validation.top_k" in result.stderr


@slow
def test_what_a_result_leaves_out_is_said(caplog):
    write_jsonl(Path("big.jsonl"), [{"prompt": f"q{n}"} for n in range(203)])
    quiz = {"source": "addition", "samples": 2, "rows": 9}
    quiz["reward"] = f"{REWARDS.partition('=')[2]}fails_on_some"
    sets = f"data.validation={json.dumps({'big': 'big.jsonl', 'quiz': quiz})}"
    result = command(
        "eval", "qwen3/tiny", "reward.function=hashed", sets, "validation.samples=1", "--out=out"
    )
    metrics = json.loads(Path("out/result.json").read_text())["metrics"]
    assert "Validation uses 200 of the 203 rows" in caplog.text
    assert f"{metrics['val/quiz/left_out']:.1%} of the answers got no score" in result.stdout
    assert f"reward    {metrics['val/big/reward']:7.3f}" in result.stdout
    known = {name: value for name, value in metrics.items() if value is not None}
    assert list(validation_lines(known))[-1].endswith(
        f"unscored {metrics['val/quiz/left_out']:.1%}"
    )


def saved(name, prompts, temperature=0.6, set_name="aime", keys=()):
    """Writes a result. `prompts` has each prompt's verdicts, as in {"text": "1010"}."""
    lines = [
        {"set": set_name, "source": name, "row": ord(text[0]), "group": group, "prompt": text}
        | {"answer": None, "correct": {"1": True, "0": False}.get(digit)}
        | {"reward": float("nan" if digit == "-" else 2 * int(digit))}
        for group, (text, digits) in enumerate(prompts.items())
        for digit in digits
    ]
    settings = SetSettings(set_name, len(prompts), 4, temperature, None, 1.0, 64, ["exact_match"])
    Path(name).mkdir()
    recipe = galley.load_recipe("qwen3/tiny", keys).model_dump(mode="json")
    write_evaluation(Path(name), Evaluation(f"model {name}", 0, [settings], {}, recipe), lines)
    return name


def test_results_are_paired_by_prompt_whatever_their_order():
    first = saved("first", {"a": "0000", "b\x1b[2J": "1100", "c": "1111", "d": "----", "x": "1111"})
    second = saved("second", {"d": "1111", "c": "1111", "b\x1b[2J": "1000", "a": "111-"}, 1.0)

    (found,) = evaluate("--compare", first, second)["sets"]
    assert (found["name"], found["better"], found["worse"]) == ("aime", 1, 1)
    assert [(p["a"], p["b"]) for p in found["prompts"]] == [(0, 1), (0.5, 0.25), (1, 1), (None, 1)]
    means = {name: [m["a"], m["b"], m["difference"]] for name, m in found["metrics"].items()}
    assert means == {
        "accuracy": pytest.approx([1 / 2, 3 / 4, 1 / 4]),
        "pass@2": pytest.approx([11 / 18, 15 / 18, 4 / 18]),
        "pass@4": pytest.approx([2 / 3, 1, 1 / 3]),
        "reward": pytest.approx([1, 3 / 2, 1 / 2]),
    }
    result = command("eval", "--compare", first, second)
    assert "1 prompts are only in first" in result.stderr
    assert "temperature of aime: 0.6 against 1.0" in result.stderr
    assert r"row 98: 50% -> 25%  'b\x1b[2J'" in result.stdout
    assert result.stdout.count("could be chance") == 4


def test_a_change_of_the_task_is_named_beside_a_comparison_and_labels_a_report():
    keys = ["data.system_prompt=Hi", "reward.function=hashed", "reward.workers=3"]
    first, second = saved("first", {"a": "0"}), saved("second", {"a": "1"}, keys=keys)
    assert command("eval", "--compare", first, second).stderr.splitlines() == [
        "Warning: The results differ in data.system_prompt: None against 'Hi'.",
        "Warning: The results differ in reward.function: 'exact_match' against 'hashed'.",
    ]
    label = read_histories([Path(first), Path(second)])[1].label
    assert label.startswith("model=model second, ")


def test_a_steady_gain_is_told_from_chance_and_other_data_is_refused():
    prompts = [chr(65 + n) for n in range(40)]
    low, high = (saved(name, dict.fromkeys(prompts, name)) for name in ("1000", "1100"))
    assert (
        "+25.0%   +17.0% to +30.6%, B is better" in command("eval", "--compare", low, high).stdout
    )
    assert "B is worse" in command("eval", "--compare", high, low).stdout
    with pytest.raises(InputError, match="no prompt in common"):
        command("eval", "--compare", low, saved("other", {"A": "1"}, set_name="quiz"))
    with pytest.raises(InputError, match="no answers to compare"):
        command("eval", "--compare", low, saved("none", {}))
    Path(high, "result.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="Upgrade Galley"):
        command("eval", "--compare", low, high)


def test_a_stored_result_still_opens():
    stored = Path(__file__).parent / "formats/evaluations/1"
    own, sums = evaluate("--compare", stored, stored)["sets"]
    assert own["metrics"]["reward"]["a"] == pytest.approx(
        (0.77349 + 2 * 0.54471 + 0.78455) / 4, 1e-4
    )
    assert [(prompt["row"], prompt["answer"]) for prompt in sums["prompts"]] == [
        (26, "167"),
        (387, "140"),
    ]
