"""Rules about the source tree itself."""

import re
import subprocess
import sys
from pathlib import Path

import galley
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
