"""pull_request.py title TEXT | families BASE: what the pull-request workflow asks."""

import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FAMILIES = sorted(path.parent.name for path in ROOT.glob("models/*/pyproject.toml"))
PACKAGES = sorted(path.parent.name for path in ROOT.glob("runtime/src/galley/*/__init__.py"))
MODULES = (*FAMILIES, *PACKAGES, "runtime", "ci", "docs")
TYPES = ("feat", "fix", "perf", "refactor", "test", "docs", "chore")


def title_problem(title: str) -> str | None:
    if not (match := re.fullmatch(r"\[([^\]]+)\] (\w+): \S.*", title)):
        return "Write the title as '[modules] type: description': [qwen3, rollout] fix: stop at eos"
    if unknown := [name for name in re.split(", *", match[1]) if name not in MODULES]:
        return f"'{unknown[0]}' is no module. Choose from: {', '.join(MODULES)}."
    return (
        None if match[2] in TYPES else f"'{match[2]}' is no type. Choose from: {', '.join(TYPES)}."
    )


def touched_families(paths: Iterable[str]) -> list[str]:
    """The runtime, and the pins, touch them all."""
    code = [path for path in paths if not path.endswith(".md")]
    shared = ("runtime/src/", "runtime/pyproject.toml", "pyproject.toml")
    return [f for f in FAMILIES if any(path.startswith((f"models/{f}/", *shared)) for path in code)]


if __name__ == "__main__":
    question, argument = sys.argv[1:]
    if question == "title":
        sys.exit(title_problem(argument))
    changed = subprocess.check_output(
        ["git", "diff", "--name-only", f"{argument}...HEAD"], text=True
    )
    print(*touched_families(changed.splitlines()))
