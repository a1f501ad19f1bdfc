import re
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest

from galley import InputError, load_recipe
from galley.family.discovery import shipped_recipes
from galley.recipe.files import dump_yaml
from galley.recipe.overlays import parse_overrides
from support.runs import cli


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipe_loads_and_survives_being_written(name, tmp_path):
    recipe = load_recipe(name)
    (tmp_path / "resolved.yaml").write_text(dump_yaml(recipe.model_dump(mode="json")))
    assert load_recipe(tmp_path / "resolved.yaml") == recipe


def test_child_overrides_its_parent_from_another_package(tmp_path):
    (tmp_path / "a.yaml").write_text("extends: qwen3/tiny\noptimizer: {lr: 3e-4, beta1: 0.5}")
    (tmp_path / "b.yaml").write_text("extends: a\noptimizer: {beta1: 0.6}\nrun: {steps: 7}")
    recipe = load_recipe(tmp_path / "b.yaml", ["run.steps=9", "model.trim=null"])
    assert (recipe.optimizer.lr, recipe.optimizer.beta1, recipe.run.steps) == (3e-4, 0.6, 9)
    assert (recipe.model.path, recipe.model.trim) == ("Qwen/Qwen3-0.6B", None)


def test_paths_are_relative_to_the_file_that_sets_them(tmp_path):
    (tmp_path / "rows.jsonl").touch()
    (tmp_path / "score.py").touch()
    (tmp_path / "addition").mkdir()
    (tmp_path / "r.yaml").write_text(
        "extends: qwen3/tiny\ndata: {train: rows.jsonl, validation: addition}\n"
        "reward: {function: 'score.py:judge'}"
    )
    recipe = load_recipe(tmp_path / "r.yaml")
    assert recipe.data.train == str(tmp_path / "rows.jsonl")
    assert recipe.data.validation == "addition"
    assert recipe.reward.function == f"{tmp_path}/score.py:judge"


def test_recipe_is_frozen():
    with pytest.raises(pydantic.ValidationError):
        load_recipe("quickstart").optimizer.lr = 1.0


def test_prose_in_an_override_stays_as_typed():
    recipe = load_recipe("quickstart", ["data.system_prompt=Answer: after #### x=1"])
    assert recipe.data.system_prompt == "Answer: after #### x=1"


@pytest.mark.parametrize(
    "text",
    [
        *("#1", "####", "&x", "*x", "!x", "|", ">", "---", "...", "-", "?", "Answer:", "%d", "@me"),
        *("007", "2024-01-01", "{answer}", "[A-D]", "[0-9]+", "[^a]", r"\d+", "<<", "=", "no"),
    ],
)
def test_text_in_an_override_is_not_changed_by_yaml(text):
    tree = parse_overrides([f"data.system_prompt={text}", f"reward.arguments.pattern={text}"]).tree
    assert tree["data"]["system_prompt"] == tree["reward"]["arguments"]["pattern"] == text


def test_an_override_is_read_by_the_type_of_its_key():
    values = {"1e-3": 0.001, "-2": -2, "true": True, "null": None, "'3'": "3", "[1, a]": [1, "a"]}
    for text, value in values.items():
        assert parse_overrides([f"reward.arguments.x={text}"]).tree["reward"]["arguments"] == {
            "x": value
        }
    keys = ["model.revision=1234e56", "data.system_prompt=[INST] Be brief", "run.dir=2024"]
    recipe = load_recipe("quickstart", keys)
    assert [recipe.model.revision, recipe.data.system_prompt, recipe.run.dir] == [
        key.partition("=")[2] for key in keys
    ]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("rollout.temprature=1", "rollout.temprature: unknown key. Did you mean 'rollout.temperat"),
        ("optimiser.lr=1", "Did you mean 'optimizer'?"),
        ("trainer.lr=1", "Did you mean 'optimizer.lr'?"),
        ("optimizer.schedule=cosin", "Did you mean 'cosine'?"),
        ("optimizer.lr=-1", "optimizer.lr: should be greater than 0, not -1"),
        ("optimizer.lr=.nan", "optimizer.lr: should be a finite number"),
        ("run.steps=true", "run.steps: should be a valid integer, not True"),
        ("rollout=3", "rollout: this is a section of keys"),
        ("optimizer.min_lr=1e-9", "'min_lr' has no effect with a constant schedule"),
        ("rollout.samples_per_prompt=1", "must be 2 or more"),
        ("algorithm.minibatches=9", "each needs a prompt"),
        ("algorithm.clip=0.1", "'clip' has no effect with one update"),
        ("algorithm.beta=0.1", "algorithm.beta: this is a key of dpo, not of grpo"),
        ("algorithm.name=pp0", "algorithm.name: 'pp0' is not a choice. Did you mean 'ppo'"),
        ("algorithm.kl_coeff=0.1", "Did you mean 'algorithm.kl_coef'"),
        (
            "data.train=[{sorce: a}]",
            "data.train.0.sorce: unknown key. Did you mean 'data.train.source'",
        ),
        ("data.columns.chosen=a", "'chosen' has no effect"),
        ("algorithm.baseline=batch_mean", "set normalize to batch or none"),
        ("steps", "Write key=value"),
        ("data.system_prompt='Rule' #1", "ends in '#1', which YAML would drop"),
        (r'data.system_prompt="Use \boxed{}"', "put it in single quotes"),
        ("rollout.samples_per_prompt=100000000", "and the limit is 2,097,152"),
        ("reward.workers=100000000", "reward.workers is 100,000,000"),
    ],
)
def test_bad_override_is_explained(override, expected):
    with pytest.raises(InputError) as error:
        load_recipe("quickstart", [override])
    assert expected in str(error.value)


def test_error_names_the_ancestor_that_holds_the_key(tmp_path):
    (tmp_path / "parent.yaml").write_text("extends: quickstart\nrun: {stepz: 3}")
    (tmp_path / "child.yaml").write_text("extends: parent.yaml\nrun: {seed: 3}")
    with pytest.raises(InputError, match=r"parent.yaml: run.stepz: .* 'run.steps'"):
        load_recipe(tmp_path / "child.yaml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("extends: r.yaml", "in a circle"),
        ("extends: smollm2/quikstart", "Did you mean 'smollm2/quickstart'"),
        ("extends: tiny", "Several recipes are named 'tiny'"),
        ("run: {steps: 1}\nrun: {seed: 1}", "duplicate key"),
        ("- a list", "must hold sections"),
        ("model: {path: x}", "data: this key is required"),
    ],
)
def test_bad_file_is_explained(text, expected, tmp_path):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=expected):
        load_recipe(tmp_path / "r.yaml")


def test_only_overrides_that_matter_get_a_run_folder_of_their_own():
    def folder(*overrides):
        return load_recipe("quickstart", overrides).run.dir

    assert folder() == folder("run.steps=99", "checkpoint.keep=1") == "runs/smollm2-quickstart"
    assert len({folder(), folder("run.seed=1"), folder("run.seed=2")}) == 3


def test_a_mixtures_run_folder_keeps_its_name_of_the_first_release():
    mixture = "data.train=[{source: addition, weight: 2}, {source: first_digit}]"
    assert load_recipe("qwen3/tiny", [mixture]).run.dir == "runs/qwen3-tiny-ed611d"


def test_each_backend_keeps_its_run_folder_of_the_first_release():
    assert load_recipe("qwen3/tiny", ["trainer.backend=fsdp"]).run.dir == "runs/qwen3-tiny"
    megatron = load_recipe("qwen3/tiny", ["trainer.backend=megatron"])
    assert megatron.run.dir == "runs/qwen3-tiny-e78066"


def test_a_family_that_cannot_be_imported_is_named_and_stops_no_other(tmp_path):
    info = tmp_path / "galley_broken-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: galley-broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[galley.families]\nbroken = galley_broken:FAMILY\n")
    (tmp_path / "galley_broken.py").write_text("import not_installed\n")
    result = cli("plan", "qwen3/tiny", cwd=tmp_path)
    assert result.returncode == 0
    assert result.stderr.count("'broken' cannot be imported (ModuleNotFoundError") == 1
    assert "Traceback" not in result.stderr


def test_bad_key_is_found_before_anything_heavy_is_imported():
    program = (
        "import sys, galley.cli\n"
        "sys.argv = ['galley', 'train', 'quickstart', 'run.stepz=1']\n"
        "try: galley.cli.main()\n"
        "finally: print({'torch', 'transformers', 'numpy', 'datasets'} & set(sys.modules))"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (2, "set()\n")
    assert run.stderr.startswith("Error: the command line: run.stepz")


def test_recipes_list_shows_every_family():
    assert [line.split()[0] for line in cli("recipes", "list").stdout.splitlines()] == list(
        shipped_recipes()
    )


def test_naming_another_model_drops_an_inherited_trim():
    assert load_recipe("qwen3/tiny", ["model.path=Qwen/Qwen3-4B"]).model.trim is None
    for overrides in (
        ["model.path=a/b", "model.trim.layers=2"],
        ["model.trim.layers=2", "model.path=a/b"],
    ):
        assert load_recipe("qwen3/tiny", overrides).model.trim.layers == 2


def test_turning_validation_off_drops_its_inherited_keys_and_refuses_new_ones():
    assert load_recipe("gsm8k", ["data.validation=null"]).validation.every == 10
    with pytest.raises(InputError, match="'rows' has no effect"):
        load_recipe("gsm8k", ["data.validation=null", "validation.rows=5"])


def test_an_algorithm_that_samples_nothing_refuses_rollout_keys():
    assert load_recipe("qwen3/tiny-sft").rollout.max_new_tokens == 256
    with pytest.raises(InputError, match="'temperature' has no effect in rollout"):
        load_recipe("qwen3/tiny-sft", ["rollout.temperature=0.5"])


def test_the_variants_in_the_docs_are_valid_recipes(tmp_path):
    text = (Path(__file__).parents[2] / "docs/algorithms.md").read_text()
    variants = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    assert len(variants) >= 4
    for variant in variants:
        (tmp_path / "r.yaml").write_text("extends: smollm2/gsm8k\n" + variant)
        assert load_recipe(tmp_path / "r.yaml").algorithm != load_recipe("gsm8k").algorithm


@pytest.mark.parametrize("command", [["--help"], ["recipes", "list"]])
def test_help_and_the_list_load_neither_the_schema_nor_yaml(command):
    program = (
        "import sys, galley.cli\n"
        "slow = {'galley.recipe.schema', 'ruamel.yaml', 'numpy'}\n"
        "try: galley.cli.main()\n"
        "finally: print(slow & set(sys.modules), file=sys.stderr)"
    )
    run = subprocess.run([sys.executable, "-c", program, *command], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "set()\n")
