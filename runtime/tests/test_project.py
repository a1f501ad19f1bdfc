"""Rules about the source tree itself."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import galley
from galley.recipe.algorithms import ALGORITHMS
from generate import generated_pages

SOURCE = Path(galley.__file__).parent
ROOT = Path(__file__).parents[2]


def files_matching(pattern):
    files = SOURCE.rglob("*.py")
    return {str(f.relative_to(SOURCE)) for f in files if re.search(pattern, f.read_text(), re.I)}


def test_only_the_platform_names_a_vendor():
    naming = files_matching(r"\b(cuda|npu|nccl|hccl)\b")
    assert {name.split("/")[0] for name in naming} == {"platform", "hardware.py"}


def test_ray_and_vllm_are_imported_in_one_package_each():
    for library, package in (("ray", "cluster/ray/"), ("vllm", "sampler/vllm/")):
        importing = files_matching(rf"(?m)^\s*(import|from) {library}\b")
        assert importing
        assert all(name.startswith(package) for name in importing)


def test_no_runtime_file_names_a_model():
    assert not files_matching("qwen|smollm")


def test_only_the_renderer_knows_how_thinking_is_marked():
    assert files_matching("think>") == {"family/renderer.py"}


def asks_for_the_algorithm(code):
    """Finds an algorithm's name as a string, or a test for the class of its recipe section."""
    sections = {base for section in ALGORITHMS.values() for base in section.__mro__}
    classes = {s.__name__ for s in sections if s.__module__ == "galley.recipe.algorithms"}
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Constant(value=str(text)) if text in ALGORITHMS:
                return True
            case ast.Call(func=ast.Name(id="isinstance" | "issubclass")) | ast.Compare():
                if classes & set(re.findall(r"\w+", ast.unparse(node))):
                    return True
            case ast.MatchClass() if ast.unparse(node.cls).rpartition(".")[2] in classes:
                return True
    return False


@pytest.mark.parametrize(
    "code",
    [
        "name == 'dpo'",
        "{'sft': 1}[name]",
        "isinstance(section, Grpo | Ppo)",
        "type(section) is algorithms.Offline",
        "match section:\n case PolicyGradient(): pass",
    ],
)
def test_each_way_to_ask_for_the_algorithm_is_recognised(code):
    assert asks_for_the_algorithm(code)


def test_only_the_tables_of_algorithms_tell_them_apart():
    asking = (file for file in SOURCE.rglob("*.py") if asks_for_the_algorithm(file.read_text()))
    names = {str(file.relative_to(SOURCE)) for file in asking}
    assert names == {"recipe/algorithms.py", "algorithms/registry.py"}, "read algorithm.needs"


def test_the_generated_docs_are_current():
    stale = [page for page, text in generated_pages().items() if page.read_text() != text]
    assert not stale, "run: hatch run generate"


def test_the_scripts_pass_shellcheck():
    files = [path for path in (*ROOT.glob("ci/**/*"), ROOT / ".ci/run") if path.is_file()]
    scripts = [path for path in files if path.read_bytes().startswith(b"#!/usr/bin/env bash")]
    assert len(scripts) >= 5
    subprocess.run([Path(sys.executable).with_name("shellcheck"), *scripts], check=True)


def test_one_import_reaches_the_public_submodules():
    program = "import galley; print(galley.family.ModelFamily, galley.rewards.math_answer)"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "math_answer" in run.stdout, run.stderr


def test_every_file_that_the_design_page_names_exists():
    named = re.findall(r"`([\w/]+/(?:\w+\.py)?)`", (ROOT / "docs/design.md").read_text())
    assert len(named) > 50
    assert not [name for name in named if not {*SOURCE.glob(f"**/{name}"), *ROOT.glob(name)}]
