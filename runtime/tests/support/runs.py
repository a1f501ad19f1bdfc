"""Short runs of the tiny recipe."""

import json
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

import galley
from galley.journal import read_journal
from galley.ops.report.diagnoses import diagnose

REWARDS = f"reward.function={Path(__file__).with_name('rewards.py')}:"
SMALL = [
    "reward.function=hashed",
    "rollout.prompts_per_step=4",
    "rollout.samples_per_prompt=4",
    "rollout.max_new_tokens=5",
    "validation.rows=8",
    "run.steps=3",
]


def small_recipe(folder, *overrides, recipe="qwen3/tiny"):
    return galley.load_recipe(recipe, [*SMALL, f"run.dir={folder}", *overrides])


def train(folder, *overrides, recipe="qwen3/tiny", fresh=False):
    return galley.train(small_recipe(folder, *overrides, recipe=recipe), fresh=fresh)


def exported(result):
    return load_file(result.model_dir / "model.safetensors")


def diagnoses_of(folder):
    """Returns every diagnosis that held at any step of a run."""
    recipe = galley.load_recipe(folder / "recipe.yaml").model_dump(mode="json")
    return diagnose(read_journal(folder / "metrics.jsonl"), recipe)


def without_timing(metrics):
    return [
        {name: value for name, value in step.items() if name.startswith(("step", "train", "data"))}
        for step in metrics
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def cli(*arguments, cwd=None):
    command = [sys.executable, "-m", "galley", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=900)
