"""Recipe upkeep, drivers, suites and the scripts of the workflows."""

import json
import math
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import galley
from galley.cli import app
from galley.errors import InputError
from galley.family import discovery
from galley.ops.nightly.checks import Check
from galley.ops.nightly.driver import installed_drivers
from galley.ops.nightly.results import source_commit
from galley.ops.nightly.running import judge
from galley.recipe.minimize import minimize
from pull_request import title_problem, touched_families

ROOT = Path(__file__).parents[2]
FLAGSHIP = "grpo-qwen3.8-27b-2n8d-megatron-tp4pp2cp2"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of one family to spoil, as the only one installed, in a checkout of its own."""
    shutil.copytree(ROOT / "models/qwen3_8", tmp_path / "qwen3_8")
    (tmp_path / "ci").mkdir()
    shutil.copy(ROOT / "ci/suites.yaml", tmp_path / "ci")
    monkeypatch.chdir(tmp_path)
    folder, families = tmp_path / "qwen3_8/src/galley_qwen3_8", discovery.installed_families()
    copy = replace(families["qwen3_8"], recipes=folder / "recipes")
    with mock.patch.dict(families, {"qwen3_8": copy}, clear=True):  # also restores their order
        yield folder


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_check_catches_each_kind_of_disorder(package):
    assert run("recipes", "check").exit_code == 0
    stale = package / "recipes/grpo-qwen3.8-27b-2n4d-fsdp.yaml"
    stale.write_text("extends: grpo-qwen3.8-27b-2n8d-fsdp\nrollout:\n  tp: 4\n")
    edit(Path("ci/suites.yaml"), f"    - qwen3_8/{FLAGSHIP}.ascend\n", "")
    result = run("recipes", "check")
    assert result.exit_code == 1
    for problem in (
        "2n4d-fsdp is misnamed: its content is that of grpo-qwen3.8-27b-2n8d-fsdp.",
        "2n4d-fsdp repeats its parent in rollout.",
        "2n4d-fsdp has no driver for ascend.",
        "2n4d-fsdp has no row in",
        f"{FLAGSHIP}.ascend is in 0 suites",
    ):
        assert problem in result.output


def test_a_suite_over_its_cap_is_caught_with_the_excess(package):
    Path("ci/suites.yaml").write_text(
        "nightly: "
        f"{{cap_device_hours: 20, drivers: [qwen3_8/{FLAGSHIP}.cuda, qwen3_8/{FLAGSHIP}.ascend]}}"
    )
    result = run("nightly", "check")
    assert result.exit_code == 1
    assert "takes 32 device-hours, 12 over its cap of 20" in result.output


def test_every_driver_passes_a_dry_run(tmp_path):
    assert run("nightly", "run", "--dry-run", "--out", tmp_path).exit_code == 0
    suites = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert {suite.get("name") for suite in suites} == installed_drivers().keys()


def test_an_unknown_platform_is_refused_with_the_known_ones():
    result = CliRunner().invoke(app, ["nightly", "list", "--platform", "npu"])
    assert result.exit_code == 2
    assert "ascend" in result.output


def test_the_flagships_driver_shares_its_parents_checks():
    driver = installed_drivers()[f"qwen3_8/{FLAGSHIP}.ascend"]
    assert list(map(str, driver.checks)) == [
        "mean(train/gen_kl_error) < 0.002",
        "max(train/reward) > 0.5",
    ]
    assert (driver.recipe.run.steps, driver.recipe.checkpoint.every, driver.device_hours) == (
        10,
        5,
        16,
    )

    def failures(count=10, **changes):
        step = {"train/gen_kl_error": 1e-3, "train/reward": 0.6} | changes
        steps = [{"step": n, **{k: v for k, v in step.items() if v}} for n in range(1, count + 1)]
        return [verdict.details for verdict in judge(driver, steps) if not verdict.passed]

    assert failures() == []
    assert failures(count=9) == ["it has 9"]
    assert failures(**{"train/reward": 0.5}) == ["it is 0.5"]
    assert failures(**{"train/reward": None}) == ["the metric is missing"]
    assert failures(**{"train/loss": math.nan}) == ["train/loss"]


@pytest.mark.slow
def test_a_failed_threshold_fails_a_real_run(package, monkeypatch):
    monkeypatch.setattr("galley.ops.nightly.results.source_commit", lambda: "abc123")
    (package / "nightly/probe.yaml").write_text(
        "{recipe: tiny, platform: cpu, steps: 1, minutes: 5, "
        "overrides: [rollout.prompts_per_step=2],"
        " checks: ['max(train/reward) > 2', 'max(train/max_logprob_error) < 1e-4']}"
    )
    result = run("nightly", "run", "qwen3_8/probe", "--out=out", "--record=results.json")
    assert result.exit_code == 1
    cases = ElementTree.parse("out/junit.xml").iter("testcase")
    assert [case.get("name") for case in cases if len(case)] == ["max(train/reward) > 2.0"]
    assert "FAILED: `qwen3_8/probe`" in Path("out/summary.md").read_text()
    record = json.loads(Path("results.json").read_text())["qwen3_8/tiny"]["cpu"]
    assert (record["passed"], record["commit"]) == (False, "abc123")


@pytest.mark.parametrize(("obstacle", "sampler"), [(None, "vllm"), ("it is absent", "builtin")])
def test_a_rehearsals_record_names_its_sampler(obstacle, sampler, package, monkeypatch):
    monkeypatch.setattr("galley.ops.verify.rehearsal._why_not_vllm", lambda platform: obstacle)
    monkeypatch.setattr("galley.ops.verify.rehearsal.rehearse", lambda recipe: [])
    run("nightly", "run", "--rehearse", f"qwen3_8/{FLAGSHIP}.cuda", "--record=results.json")
    record = json.loads(Path("results.json").read_text())[f"qwen3_8/{FLAGSHIP}"]
    assert record["rehearsal"]["sampler"] == sampler


def test_a_run_on_a_stand_in_is_never_recorded(package, monkeypatch):
    monkeypatch.setenv("GALLEY_STAND_IN", "cuda")
    with pytest.raises(InputError, match="stand-in"):
        run("nightly", "run", "--platform=cuda", "--record=results.json")
    assert not Path("results.json").exists()


def test_the_recorded_commit_is_that_of_the_imported_source(tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    package, family, installed = (tmp_path / name for name in ("galley", "models", "venv"))
    for folder in (package, family, installed):
        folder.mkdir()
        (folder / "code.py").touch()
    git("init", "--quiet")
    git("add", "galley", "models")
    git("commit", "--quiet", "--message=first")
    assert (source_commit(package), source_commit(installed)) == (git("rev-parse", "HEAD"), None)
    (family / "code.py").write_text("changed = True\n")
    assert source_commit(package) == git("rev-parse", "HEAD") + "-dirty"


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').system('x') < 1",
        "mean(a) < nan",
        "mean(a) < 1e999",
        "avg(a) < 1",
        "mean(a) == 1",
    ],
)
def test_only_checks_parse(text):
    with pytest.raises(InputError):
        Check.parse(text)


def test_minimize_drops_repeats_and_keeps_every_comment(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(
        "# Mine.\nextends: qwen3/tiny\n"
        "model:\n  path: Qwen/Qwen3-0.6B  # this drops the trim\n"
        "data:\n  # the usual task\n  train: 'first_digit'  # as before\n  system_prompt: 'a # b'\n"
        "rollout: {max_new_tokens: 1, top_k: 5, temperature: 1.0}\n"
        "optimizer:\n  lr: 0.001\n# The end.\n"
    )
    before = galley.load_recipe(path)
    assert run("recipes", "minimize", "--check", path).exit_code == 1
    assert run("recipes", "minimize", path).exit_code == 0
    assert path.read_text() == (
        "# Mine.\nextends: qwen3/tiny\n"
        "model:\n  path: Qwen/Qwen3-0.6B  # this drops the trim\n"
        "data:\n  # the usual task\n  # as before\n  system_prompt: 'a # b'\n"
        "rollout: {top_k: 5}\n# The end.\n"
    )
    assert (galley.load_recipe(path), minimize(path)[1]) == (before, [])


def test_show_names_the_file_that_set_each_value():
    lines = run("recipes", "show", FLAGSHIP, "run.seed=3").output.splitlines()
    origins = {line.partition(":")[0]: line.rpartition("# ")[2] for line in lines}
    assert origins["trainer.pp"] == f"qwen3_8/{FLAGSHIP}"
    assert origins["trainer.tp"] == "qwen3_8/grpo-qwen3.5-9b-1n8d-megatron-tp4"
    assert (origins["run.seed"], origins["trainer.ep"]) == ("the command line", "default")


def test_the_pull_request_rules():
    assert title_problem("[qwen3, rollout] fix: stop at eos") is None
    assert all(map(title_problem, ["fix: it", "[qwen4] fix: it", "[ci] mend: it", "[ci] fix: "]))
    assert touched_families(["models/qwen3/src/x.py", "models/qwen3_8/guide.md"]) == ["qwen3"]
    assert len(touched_families(["runtime/src/galley/api.py"])) == 5
