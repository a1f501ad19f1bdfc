"""The runtime with one family, in a clean environment outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from galley.platform import PLATFORMS
from support.runs import SMALL

ROOT = Path(__file__).parents[2]
PACKAGES = {"galley-rl": "runtime", "galley-qwen3": "models/qwen3"}


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_it_trains_from_wheels_and_from_a_git_url(tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments, status=0):
        program = shutil.which(program, path=tmp_path / "env/bin") or program
        result = subprocess.run(
            [program, *map(str, arguments)],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    def train(name):
        run("galley", "train", "qwen3/tiny", *SMALL, f"run.dir={name}")
        assert (tmp_path / name / "model/model.safetensors").exists()
        assert {line.split("/")[0] for line in run("galley", "recipes", "list").splitlines()} == {
            "qwen3"
        }
        assert "qwen3/" in run("galley", "nightly", "list")
        assert "#SBATCH" in run("galley", "submit", "qwen3/tiny", "--slurm")

    run(sys.executable, "-m", "venv", "env")
    run(
        "pip",
        "wheel",
        "--no-deps",
        "-w",
        "wheels",
        *(ROOT / folder for folder in PACKAGES.values()),
    )
    run("pip", "install", f"torch=={PLATFORMS['cpu'].stack['torch']}", *tmp_path.glob("wheels/*"))
    train("from-wheels")
    for key, extra in (
        ("trainer.backend=megatron", "megatron"),
        ("cluster.launcher=ray", "ray"),
        ("logging.wandb_project=p", "wandb"),
    ):
        assert f"pip install './runtime[{extra}]'" in run(
            "galley", "train", "qwen3/tiny", key, status=2
        )

    run("pip", "uninstall", "-y", *PACKAGES)
    run(
        "pip",
        "install",
        *(f"git+{ROOT.as_uri()}#subdirectory={folder}" for folder in PACKAGES.values()),
    )
    train("from-git")
