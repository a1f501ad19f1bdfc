"""The diagnoses: their rules on written-out metrics, and each on a real run that has the fault."""

import math
import random
import re
from functools import reduce
from pathlib import Path

import pytest

import galley
from galley.journal import read_journal
from galley.ops.report import diagnosis_rules
from galley.ops.report.diagnoses import diagnose
from galley.recipe.keys import walk_keys
from galley.sampler.builtin import draw
from support import faulty_rewards
from support.runs import REWARDS, small_recipe

slow, full = pytest.mark.slow, pytest.mark.full
FAULTY = f"reward.function={Path(faulty_rewards.__file__)}:"

CUT_OFF, UNFINISHED = "Most answers are cut off", "Most answers are unfinished"
TOO_HARD = "Groups give no signal: the prompts are too hard"
TOO_EASY = "Groups give no signal: the prompts are too easy"
LENGTH, ENTROPY = "Answer length has collapsed", "Entropy has collapsed"
FAILING, WAITS = "The reward is failing", "The trainer mostly waits"
MISMATCH = "Sampler and trainer are drifting apart"
STALE = "The trainer is drifting away from its stale samples"

HEALTHY = {
    "train/reward": 0.4,
    "train/accuracy": 0.4,
    "train/lowest_reward": 0.0,
    "train/responses": 64,
    "train/response_tokens": 200.0,
    "train/entropy": 1.0,
    "train/truncated": 0.1,
    "train/unfinished": 0.0,
    "train/flat_groups": 0.3,
    "train/solved_groups": 0.1,
    "train/reward_errors": 0,
    "train/reward_timeouts": 0,
    "train/left_out": 0.0,
    "train/mismatch_alarm": 0,
    "train/token_mult_prob_error": 1.01,
    "time/step": 100.0,
    "time/trainer_idle": 40.0,
    "time/sampler_idle": 62.0,
}
ALL_WRONG = {"train/reward": 0.0, "train/flat_groups": 1.0, "train/solved_groups": 0.0}
LONG_ROLLOUT = {"time/trainer_idle": 90.0, "time/sampler_idle": 12.0}
SPLIT = {"rollout": {"placement": "split"}}
FAULTS = [
    (CUT_OFF, {"train/truncated": 0.7}, "70%"),
    (UNFINISHED, {"train/unfinished": 0.6}, "60%"),
    (TOO_HARD, ALL_WRONG, "100%"),
    (TOO_EASY, {"train/flat_groups": 0.95, "train/solved_groups": 0.9}, "95%"),
    (LENGTH, {"train/response_tokens": 20.0}, "from 200 "),
    (ENTROPY, {"train/entropy": 0.05}, "to 0.05 "),
    (FAILING, {"train/reward_errors": 16, "train/left_out": 0.25}, "25%"),
    (FAILING, {"train/reward_timeouts": 32}, "50%"),
    (FAILING, {"train/left_out": 0.75}, "75%"),
    (MISMATCH, {"train/mismatch_alarm": 1, "train/token_mult_prob_error": 1.3}, "1.3"),
    (STALE, {"train/corrected_fraction": 0.2, "train/staleness": 3.0}, "20%"),
    (WAITS, {"time/trainer_idle": 90.0, "time/sampler_idle": 80.0}, "70%"),
]


def history(*stretches):
    """Returns metrics.jsonl for pairs of a number of steps and how those differ from health."""
    changes = [change for count, change in stretches for _ in range(count)]
    steps = ({"step": n, **HEALTHY, **change} for n, change in enumerate(changes, 1))
    return [{"step": 0, "val/accuracy": 0.0}, *steps]


def titles(steps, recipe=None):
    return [diagnosis.title for diagnosis in diagnose(steps, recipe or {})]


@pytest.mark.parametrize(("title", "fault", "figure"), FAULTS)
def test_a_fault_gives_its_diagnosis_alone_with_its_figure(title, fault, figure):
    steps = history((10, {}), (10, fault))
    (found,) = diagnose(steps, {})
    assert (found.title, found.last_step, found.is_current) == (title, 20, True)
    assert figure in found.evidence
    assert found.metric in steps[-1]
    assert 11 - diagnosis_rules.WINDOW_STEPS < found.first_step <= 11


def test_a_fault_that_has_passed_is_told_by_its_longest_stretch():
    fault = {"train/truncated": 1.0}
    (found,) = diagnose(history((10, {}), (20, fault), (10, {}), (5, fault), (10, {})), {})
    # The mean of five steps is above a half while three of them have the fault.
    assert (found.first_step, found.last_step, found.is_current) == (9, 32, False)


def test_a_fault_that_the_run_is_already_curing_is_not_told():
    assert titles(history(*((1, {"train/truncated": share}) for share in (1.0, 0.7, 0.3)))) == []


def test_one_unlucky_step_is_no_fault():
    unlucky = ALL_WRONG | {"train/truncated": 1.0, "train/entropy": 0.0, "train/left_out": 0.125}
    assert titles(history((1, unlucky), (5, {}), (1, unlucky), (5, {}))) == []


@pytest.mark.parametrize("missing", [math.nan, None])
def test_a_value_that_is_missing_is_not_judged(missing):
    for name in HEALTHY:
        assert titles(history((5, {}), (5, {name: missing}))) == []


def test_answers_of_one_token_are_not_cut_off():
    assert titles(history((5, {"train/truncated": 1.0})), {"rollout": {"max_new_tokens": 1}}) == []


def test_flat_groups_are_no_fault_where_they_still_teach():
    flat = {"train/flat_groups": 1.0}
    assert titles(history((5, flat | {"train/teacher_kl": 0.5}))) == []
    assert titles(history((5, flat)), {"algorithm": {"baseline": "batch_mean"}}) == []
    assert titles(history((5, flat | {"critic/value": 0.1}))) == []
    assert titles(history((5, ALL_WRONG | {"critic/value": 0.1}))) == [TOO_HARD]


@pytest.mark.parametrize(
    "logged", [{"train/skipped_groups": 1.0}, {"train/sampled_groups": 32, "train/kept_groups": 1}]
)
def test_flat_groups_are_found_in_the_metrics_of_earlier_releases(logged):
    for accuracy, title in ((0.0, TOO_HARD), (1.0, TOO_EASY)):
        step = {"train/reward": accuracy, "train/accuracy": accuracy, **logged}
        assert titles([{"step": n, **step} for n in (1, 2, 3)]) == [title]


def test_brief_and_sure_is_healthy_while_it_pays():
    brief = {"train/response_tokens": 10.0, "train/entropy": 0.01}
    learnt = [(10, {}), (10, brief | {"train/reward": 0.8})]
    assert titles(history(*learnt)) == []
    assert titles(history(*learnt, (10, brief | {"train/reward": 0.5}))) == [LENGTH, ENTROPY]
    solved = {"train/reward": 0.95, "train/accuracy": 0.95}
    assert titles(history((10, solved), (10, solved | brief))) == []
    far, near = {"train/teacher_kl": 2.0}, {"train/teacher_kl": 0.2}
    assert titles(history((10, far), (10, near | brief))) == []
    assert titles(history((10, far), (10, far | brief))) == [LENGTH, ENTROPY]


def test_a_gain_within_the_noise_does_not_excuse_a_collapse():
    noisy = [(1, {"train/entropy": 0.01, "train/reward": r}) for r in (0.3, 0.55) * 5]
    (found,) = diagnose(history((10, {}), *noisy), {})
    assert (found.title, found.is_current) == (ENTROPY, True)


def test_a_long_noisy_run_that_has_learnt_stays_silent():
    chance = random.Random(0)
    learnt = ({"train/entropy": 0.1, "train/reward": chance.gauss(0.75, 0.05)} for _ in range(500))
    assert titles(history((10, {}), *((1, step) for step in learnt))) == []


def test_a_long_rollout_is_a_fault_only_if_it_leaves_devices_idle():
    steps = history((5, LONG_ROLLOUT))
    assert titles(steps) == []
    assert diagnose(steps, SPLIT)[0].keys[0] == "rollout.max_staleness"
    asynchronous = {"rollout": {"placement": "split", "max_staleness": 2}}
    assert diagnose(steps, asynchronous)[0].keys[0] == "rollout.devices"
    assert titles(history((1, LONG_ROLLOUT), (2, {})), asynchronous) == []


SETTINGS = [
    ("tiny", []),
    ("tiny-ppo", []),
    ("tiny-distill", []),
    ("tiny-agent", ["rollout.max_new_tokens=9", "reward.extra=[{function: hashed}]"]),
    ("tiny", ["algorithm={dynamic_sampling: {}, epochs: 2, overlong_tokens: 1}"]),
    ("tiny", ["rollout={max_new_tokens: 9, placement: split}", "cluster.devices_per_node=2"]),
    (
        "tiny",
        [
            "rollout={engine: vllm, placement: split, max_staleness: 1, keep_stale_cache: true}",
            "rollout.vllm_arguments={kv_cache_dtype: fp8}",
            "cluster.devices_per_node=2",
        ],
    ),
]


@pytest.mark.parametrize(("name", "overrides"), SETTINGS)
def test_advice_names_keys_of_the_recipe_and_values_that_it_accepts(name, overrides):
    recipe = galley.load_recipe(f"qwen3/{name}", overrides).model_dump(mode="json")
    faults = [fault for _, fault, _ in FAULTS] + [LONG_ROLLOUT, ALL_WRONG | {"train/truncated": 1}]
    own = {"train/turns": 2.0} if "agent" in name else {}
    found = [d for fault in faults for d in diagnose(history((5, own), (5, own | fault)), recipe)]
    assert len({diagnosis.title for diagnosis in found}) >= 8
    for diagnosis in found:
        assert diagnosis.keys
        for key in diagnosis.keys:
            *sections, last = key.split(".")
            assert last in reduce(dict.get, sections, recipe)
    for setting in {s for d in found for s in re.findall(r"[\w.]+=[\w{}]+", d.advice)}:
        # That change of placement also takes away the keys that only `split` has.
        if not (setting.endswith("colocated") and recipe["rollout"]["keep_stale_cache"]):
            galley.load_recipe(f"qwen3/{name}", [*overrides, setting])


def test_every_key_in_the_rules_exists():
    known = {key for key, _ in walk_keys()}
    sections = "|".join({key.partition(".")[0] for key in known})
    source = Path(diagnosis_rules.__file__).read_text()
    named = set(re.findall(rf"(?<![\w./])(?:{sections})(?:\.[a-z_]+)+", source))
    assert len(named) > 20
    assert named <= known


def diagnosed(folder, *overrides, recipe="qwen3/tiny"):
    """Trains, and returns the diagnoses by title."""
    recipe = small_recipe(folder, *overrides, recipe=recipe)
    found = diagnose(galley.train(recipe).metrics, recipe.model_dump(mode="json"))
    return {diagnosis.title: diagnosis for diagnosis in found}


UNSOLVABLE = ["data.train=multiplication", "reward.function=math_answer"]
ONE_TOKEN = "rollout.max_new_tokens=1"
STOPPING = "rollout={max_new_tokens: 20, stop: [a, b]}"


@slow
def test_a_run_with_a_small_budget_is_told_once_and_in_its_summary(tmp_path, capsys):
    found = diagnosed(tmp_path, "run.steps=5")
    assert list(found) == [CUT_OFF]
    assert "rollout.max_new_tokens (now 5)" in found[CUT_OFF].advice
    lines = [line for line in capsys.readouterr().out.splitlines() if not line.startswith(" ")]
    assert [line for line in lines if CUT_OFF in line] == [
        f"Diagnosis: {CUT_OFF}.",
        f"Since step 1: {CUT_OFF}.",
    ]
    assert lines[lines.index(f"Diagnosis: {CUT_OFF}.") - 1].startswith("step 3/5")
    # A resumed run remembers the steps before it, so it need not wait for three more.
    diagnosed(tmp_path, "run.steps=6")
    assert f"Diagnosis: {CUT_OFF}." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("recipe", "term"),
    [
        pytest.param("tiny", "algorithm.entropy_coef=0.01", marks=slow),
        pytest.param("tiny", "algorithm.kl_coef=0.1", marks=full),
        pytest.param("tiny-ppo", "algorithm.kl_coef=0.1", marks=full),
    ],
)
def test_a_run_whose_prompts_are_too_hard(recipe, term, tmp_path):
    keys = [*UNSOLVABLE, ONE_TOKEN, term]
    assert list(diagnosed(tmp_path, *keys, recipe=f"qwen3/{recipe}")) == [TOO_HARD]


@slow
def test_a_run_whose_easy_prompts_dynamic_sampling_drops(tmp_path):
    keys = [FAULTY + "always_right", ONE_TOKEN, "algorithm.dynamic_sampling={}"]
    assert list(diagnosed(tmp_path, *keys)) == [TOO_EASY]


@slow
def test_a_run_whose_entropy_collapses_on_noise(tmp_path):
    found = diagnosed(tmp_path, FAULTY + "noise", ONE_TOKEN, "optimizer.lr=0.1", "run.steps=25")
    assert found[ENTROPY].keys[0] == "optimizer.lr"


@slow
def test_a_run_whose_length_a_penalty_collapses(tmp_path):
    keys = [*UNSOLVABLE, "algorithm.overlong_tokens=20", "optimizer.lr=0.02"]
    found = diagnosed(tmp_path, STOPPING, *keys, "run.steps=20")
    assert found[LENGTH].keys[0] == "algorithm.overlong_penalty"


@full
def test_a_run_that_is_rewarded_for_brevity_has_not_collapsed(tmp_path):
    recipe = small_recipe(
        tmp_path, STOPPING, FAULTY + "brevity", "optimizer.lr=0.02", "run.steps=20"
    )
    steps = galley.train(recipe).metrics
    assert steps[-1]["train/response_tokens"] < steps[1]["train/response_tokens"] / 8
    assert not {LENGTH, ENTROPY} & {*titles(steps, recipe.model_dump(mode="json"))}


@slow
def test_a_run_whose_reward_raises(tmp_path):
    found = diagnosed(tmp_path, REWARDS + "fails_on_some", "reward.max_failure_rate=1")
    assert found[FAILING].keys == ("reward.function",)


@slow
def test_a_run_whose_sampler_computes_another_model(tmp_path, monkeypatch, capsys):
    scaled = draw.scaled_logits
    monkeypatch.setattr(draw, "scaled_logits", lambda logits, t: scaled(logits, 2 * t))
    assert list(diagnosed(tmp_path, ONE_TOKEN)) == [MISMATCH]
    printed = capsys.readouterr().out
    assert printed.count(f"Diagnosis: {MISMATCH}") == 1
    assert "Warning" not in printed


@slow
def test_a_run_that_outruns_its_stale_samples(tmp_path):
    keys = ["rollout.max_staleness=4", "algorithm.correction=icepop", "optimizer.lr=0.1"]
    found = diagnosed(tmp_path, *keys, "run.steps=8")
    assert found[STALE].keys[0] == "rollout.max_staleness"
    assert MISMATCH not in found


@pytest.mark.parametrize(
    "placement",
    [
        pytest.param([], marks=slow),
        pytest.param(["rollout.placement=split", "cluster.devices_per_node=2"], marks=full),
    ],
)
def test_a_run_that_waits_for_its_reward(placement, tmp_path):
    found = diagnosed(
        tmp_path, FAULTY + "slow", ONE_TOKEN, "rollout.prompts_per_step=1", *placement
    )
    assert found[WAITS].keys == ("rollout.max_staleness", "reward.workers")


@slow
def test_flat_groups_count_every_sampled_group_although_dynamic_sampling_drops_them(tmp_path):
    keys = [FAULTY + "by_first_digit", "algorithm.dynamic_sampling={}", "logging.samples=all"]
    steps = galley.train(small_recipe(tmp_path, *keys, "run.steps=2")).metrics[1:]
    lines = [line for line in read_journal(tmp_path / "samples.jsonl") if line["split"] == "train"]
    for step in steps:
        rewards = [line["reward"] for line in lines if line["step"] == step["step"]]
        groups = [set(rewards[start : start + 4]) for start in range(0, len(rewards), 4)]
        assert step["train/responses"] == len(rewards) == 4 * step["train/sampled_groups"]
        assert step["train/flat_groups"] == sum(len(group) == 1 for group in groups) / len(groups)
        assert step["train/solved_groups"] == groups.count({1.0}) / len(groups)
    assert any(0 < step["train/solved_groups"] < step["train/flat_groups"] < 1 for step in steps)
