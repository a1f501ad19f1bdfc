"""The locks of ci/stacks against their inputs, and the scripts and images that install them."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
STACKS = ROOT / "ci/stacks"
OVERRIDES_FILE = STACKS / "ascend/overrides.toml"
OVERRIDES = tomllib.loads(OVERRIDES_FILE.read_text())


def read_project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def read_pins(file):
    lines = (STACKS / file).read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


def locked_releases(stack):
    """Returns the lock's pins, and the releases that the stack's folders stand in for."""
    projects = (read_project(file.parent) for file in STACKS.glob(f"{stack}/*/pyproject.toml"))
    return read_pins(f"{stack}.txt") | {project["name"]: project["version"] for project in projects}


def requirements_in(file):
    """Yields what an input asks for, through its includes and with the overrides applied."""
    for line in (STACKS / file).read_text().splitlines():
        if line.startswith("-r "):
            yield from requirements_in(line.removeprefix("-r "))
        elif line.startswith("./"):
            project = read_project(STACKS / line)
            for requirement in map(Requirement, project["dependencies"]):
                if not is_overridden(project["name"], requirement.name):
                    yield requirement
        elif not line.startswith("#"):
            yield Requirement(line)


def runtime_requirements(extras):
    project = read_project(ROOT / "runtime")
    pending = [*project["dependencies"], f"{project['name']}[{extras}]"]
    while pending:
        requirement = Requirement(pending.pop())
        if requirement.name != project["name"]:
            yield requirement
            continue
        for extra in requirement.extras:
            pending += project["optional-dependencies"][extra]


def is_overridden(package, dependency):
    package, dependency = canonicalize_name(package), canonicalize_name(dependency)
    return any(
        entry == dependency
        if isinstance(entry, str)
        else entry["package"]["name"] == package
        and dependency in [Requirement(line).name for line in entry["dependencies"]]
        for entries in OVERRIDES.values()
        for entry in entries
    )


def unmet(requirements, pins):
    return [
        str(requirement)
        for requirement in requirements
        if (pin := pins.get(canonicalize_name(requirement.name))) is None
        or not requirement.specifier.contains(pin, prereleases=True)
    ]


def run(*command, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, env=inherited | variables, capture_output=True, text=True)


def run_steps(stack):
    """Returns the commands of an image's RUN instructions, in order."""
    dockerfile = (STACKS / f"{stack}.Dockerfile").read_text().replace("\\\n", "")
    return re.findall(r"(?m)^RUN (.*)", dockerfile)


@pytest.mark.parametrize("stack", ["cuda", "ascend"])
def test_a_lock_holds_only_exact_pins(stack):
    lines = (STACKS / f"{stack}.txt").read_text().splitlines()
    assert len(lines) > 100
    assert [line for line in lines if not re.fullmatch(r"[a-z0-9-]+==[\w.]+", line)] == []


@pytest.mark.parametrize("stack", ["cuda", "ascend"])
def test_a_lock_meets_its_inputs_and_the_runtimes_requirements(stack):
    wanted = [
        *requirements_in(f"{stack}.in"),
        *runtime_requirements(f"{stack},mcp,tensorboard,wandb"),
    ]
    assert not unmet(wanted, locked_releases(stack)), "run: hatch run lock"


def test_each_override_is_for_the_locked_release_and_is_in_the_lock():
    releases = locked_releases("ascend")
    for entry in (*OVERRIDES["override-dependencies"], *OVERRIDES["exclude-dependencies"]):
        if not isinstance(entry, str):
            assert releases[entry["package"]["name"]] == entry["package"]["version"]
    for entry in OVERRIDES["override-dependencies"]:
        assert not unmet(map(Requirement, entry["dependencies"]), releases), "run: hatch run lock"


def test_each_override_has_its_reason_above_it():
    with_reasons = re.findall(r'(?m)^  # .*\n  [{"]', OVERRIDES_FILE.read_text())
    assert len(with_reasons) == sum(map(len, OVERRIDES.values()))


def test_the_ascend_lock_has_nothing_built_for_cuda():
    names = read_pins("ascend.txt")
    assert not [name for name in names if re.match("nvidia|cuda|flashinfer|triton$", name)]


def test_the_cuda_image_has_rdma_and_flashinfers_kernels():
    steps = run_steps("cuda")
    (apt,) = (step for step in steps if "apt-get install" in step)
    assert {"libibverbs1", "ibverbs-providers"} <= set(apt.split())
    assert any(step.endswith("python -m flashinfer download-kernels") for step in steps)
    assert "flashinfer-python" in read_pins("cuda.txt")


def test_the_ascend_image_builds_fla_npu_over_the_lock_and_reads_data():
    scripts = re.findall(r"ci/stacks/(\S+)", " ".join(run_steps("ascend")))
    assert scripts == ["install-ascend", "install-fla-npu", "check_data.py"]


@pytest.mark.parametrize(
    ("soc_version", "built_for"),
    [("ascend910b1", "ascend910b"), ("ascend910_9391", "ascend910_93"), ("ascend310p1", None)],
)
def test_fla_npu_is_built_for_the_images_chip(soc_version, built_for, tmp_path):
    for program, body in (("git", ":"), ("python", 'echo "$FLA_NPU_SOC"')):
        (tmp_path / program).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / program).chmod(0o755)
    result = run(
        STACKS / "install-fla-npu",
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        SOC_VERSION=soc_version,
        ASCEND_HOME_PATH=str(tmp_path),
    )
    if built_for:
        assert (result.returncode, result.stdout.strip()) == (0, built_for)
    else:
        assert (result.returncode, result.stdout) == (2, "")
        assert "Set it to ascend910b1 for A2" in result.stderr


@pytest.mark.full
def test_install_ascend_refuses_a_python_without_vllm_ascend(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    result = run(STACKS / "install-ascend", PATH=f"{tmp_path}/bin:{os.environ['PATH']}")
    assert result.returncode == 2
    assert "Start from vllm-ascend 0.23.0's image" in result.stderr


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not shutil.which("python3.12"), reason="the lock is for Python 3.12")
def test_the_ascend_locks_cpu_packages_install_together_and_read_data(tmp_path):
    def succeed(*command, **variables):
        result = run(*command, **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    # pyenv's python3.12 runs only when that version is selected.
    succeed("python3.12", "-m", "venv", tmp_path, PYENV_VERSION="3.12")
    python = tmp_path / "bin/python"
    prebuilt = read_pins("ascend/prebuilt.in")
    pins = [
        f"{name}=={pin}" for name, pin in read_pins("ascend.txt").items() if name not in prebuilt
    ]
    install = (python, "-m", "pip", "install", "--no-deps", "--no-compile")
    succeed(*install, "--only-binary", ":all:", *pins)
    succeed(*install, ROOT / "runtime")

    # pip may miss only what the image brings, and what an override leaves out.
    complaints = run(python, "-m", "pip", "check").stdout.splitlines()
    assert complaints
    for complaint in complaints:
        missing = re.fullmatch(r"(\S+) \S+ requires (\S+), which is not installed\.", complaint)
        assert missing, complaint
        assert missing[2] in prebuilt or is_overridden(*missing.groups()), complaint

    # A wheel that was built for numpy 2 alone fails here, whatever its metadata says.
    modules = "cv2, numba, pandas, ray, scipy.sparse, sklearn, tensorboard, transformers, wandb"
    succeed(python, "-c", f"import {modules}")
    assert succeed(python, STACKS / "check_data.py").splitlines() == [
        "Read 300 Parquet rows.",
        "Read 300 Hub-style rows.",
    ]
