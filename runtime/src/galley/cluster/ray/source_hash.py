"""Hashes of the source that a process imports, by which the driver finds a node that differs."""

import hashlib
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path


def source_hashes() -> dict[str, str]:
    """Returns a hash for Galley and for each installed family, by the name of its module."""
    families = [point.module for point in entry_points(group="galley.families")]
    return {name: _hash_of(name) for name in ("galley", *families)}


def _hash_of(module: str) -> str:
    file = Path(str(import_module(module).__file__))
    files = file.parent.rglob("*.py") if file.name == "__init__.py" else [file]
    digest = hashlib.sha256()
    for path in sorted(files):
        digest.update(bytes(path.relative_to(file.parent)) + b"\0" + path.read_bytes())
    return digest.hexdigest()[:12]
