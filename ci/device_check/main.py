"""Checks this checkout on one GPU or NPU, and writes a record of what passed.

Galley need not be installed, and nothing is downloaded. The parts run side by side, each in a
process of its own, so that one that crashes or hangs costs no other its result.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from parts import PARTS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
LIMIT_SECONDS, MAX_AT_ONCE, LINES_SHOWN = 8 * 60 - 10, 6, 40
ERROR_END = 200
REQUIRED = ("torch", "transformers", "bokeh", "pebble", "pydantic", "ruamel.yaml")
OPTIONAL = ("triton", "flash-linear-attention", "torch-npu", "megatron-core", "vllm")


class PartFailed(Exception):
    """A part's process gave no result. The arguments are the reason and the end of its output."""


class Runner:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self._deadline = scratch, time.monotonic() + LIMIT_SECONDS
        self._processes: list[subprocess.Popen] = []
        cores = len(os.sched_getaffinity(0))
        self.at_once = min(cores, MAX_AT_ONCE)
        folders = [*_checkout_as_installed(scratch), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._variables = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": str(cores // self.at_once),
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "TRANSFORMERS_VERBOSITY": "error",
        }

    def result_of(self, name: str) -> Any:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise PartFailed("the 8 minutes ran out before it began", "")
        folder = Path(mkdtemp(dir=self._scratch))
        with (folder / "log").open("w+", errors="replace") as log:
            process = subprocess.Popen(
                [sys.executable, HERE / "parts.py", name, folder],
                env=self._variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            self._processes.append(process)
            try:
                if not process.wait(seconds):
                    return json.loads((folder / "result.json").read_text())
                reason = _error_in(folder)
            except subprocess.TimeoutExpired:
                reason = "the 8 minutes ran out"
                _end(process)
            log.seek(0)
            lines = log.read().strip().splitlines()[-LINES_SHOWN:] or [f"status {process.wait()}"]
        raise PartFailed(reason or lines[-1], "\n".join(lines))

    def outcome_of(self, name: str) -> dict[str, Any]:
        started, needs, output = time.monotonic(), PARTS[name].needs, ""
        if needs and not _version(needs):
            status, details = "skipped", f"needs {needs}"
        else:
            try:
                status, details = "passed", self.result_of(name)
            except PartFailed as failure:
                status, (details, output) = "FAILED", failure.args
        seconds = round(time.monotonic() - started)
        print(f"{status:8}{name:40}{seconds:4} s  {details}\n{output}".rstrip(), flush=True)
        return {"status": status, "seconds": seconds, "details": details}

    def stop(self) -> None:
        self._deadline = 0
        for process in self._processes:
            if process.poll() is None:
                _end(process)


def _error_in(folder: Path) -> str | None:
    """Returns a part's exception on one line. A worker's traceback loses its middle."""
    if not (file := folder / "error.txt").exists():
        return None
    text = " ".join(file.read_text().split())
    return text if len(text) <= 2 * ERROR_END else f"{text[:ERROR_END]} ... {text[-ERROR_END:]}"


def _end(process: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _checkout_as_installed(scratch: Path) -> list[Path]:
    """Returns the folders that let Python import the runtime and find the families."""
    for file in ROOT.glob("models/*/pyproject.toml"):
        project = tomllib.loads(file.read_text())["project"]
        info = scratch / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
        families = project["entry-points"]["galley.families"].items()
        lines = ["[galley.families]", *(f"{name} = {target}" for name, target in families)]
        (info / "entry_points.txt").write_text("\n".join(lines))
    return [scratch, ROOT / "runtime/src", *ROOT.glob("models/*/src")]


def _check_device(runner: Runner) -> dict[str, Any]:
    started = time.monotonic()
    device = runner.result_of("device")
    if device["platform"] == "cpu":
        raise PartFailed("torch finds no GPU or NPU. 'hatch run stand-in cuda' provides one.", "")
    versions = {name: found for name in (*REQUIRED[:2], *OPTIONAL) if (found := _version(name))}
    print(f"{device['device']}, with {', '.join(map(' '.join, versions.items()))}", flush=True)
    together = [name for name, part in PARTS.items() if not part.runs_alone]
    pool = ThreadPoolExecutor(runner.at_once)
    outcomes = dict(zip(together, pool.map(runner.outcome_of, together), strict=True))
    outcomes |= {name: runner.outcome_of(name) for name in PARTS if name not in together}
    return device | {
        "is_stand_in": "GALLEY_STAND_IN" in os.environ,
        "date": date.today().isoformat(),
        "versions": versions,
        "seconds": round(time.monotonic() - started),
        "parts": outcomes,
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/device-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=HERE / "records", help="the record's folder")
    folder = parser.parse_args().out
    if missing := [name for name in REQUIRED if not _version(name)]:
        parser.error(f"this Python lacks {', '.join(missing)}. See {HERE / 'requirements.txt'}.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out {folder} cannot be a folder: {error.strerror}")
    with TemporaryDirectory(prefix="galley-device-check-") as scratch:
        runner = Runner(Path(scratch))
        try:
            record = _check_device(runner)
        except PartFailed as failure:
            parser.error(failure.args[0])
        finally:
            runner.stop()
    path = folder / f"{re.sub('[^a-z0-9]+', '-', record['device'].lower()).strip('-')}.json"
    path.write_text(json.dumps(record, indent=2) + "\n")
    statuses = [outcome["status"] for outcome in record["parts"].values()]
    counts = ", ".join(f"{statuses.count(kind)} {kind}" for kind in sorted(set(statuses)))
    print(f"{counts}, in {record['seconds']} s. The record is {path}.")
    return int("FAILED" in statuses)


if __name__ == "__main__":
    sys.exit(main())
