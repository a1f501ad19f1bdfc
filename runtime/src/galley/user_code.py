"""Loads the Python files that a recipe names: rewards, tools, environments and programs."""

import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Collection
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from galley.errors import InputError
from galley.seeds import derive_seed


@cache
def run_file(path: Path) -> dict[str, Any]:
    """Runs a file once, and returns its variables."""
    # Every process gives a file the same name, so that objects of its classes can be pickled.
    name = f"galley_user_{derive_seed(str(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"There is no Python file {path.resolve()}.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # The modules beside the file come after installed ones, and before the working directory's.
    sys.path.append(str(path.parent))
    sys.path.sort(key=lambda folder: Path(folder).resolve() == Path.cwd())
    try:
        spec.loader.exec_module(module)
    except InputError as error:
        raise InputError(f"{path} does not load: {error}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} does not load: {type(error).__name__}: {error}") from None
    return vars(module)


def local_modules(names: Collection[str]) -> dict[Path, ModuleType]:
    """Returns these modules by their files, less those of Python, its packages and Galley."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    libraries = [Path(folder).resolve() for folder in installed]
    libraries.append(Path(__file__).resolve().parent)
    # A lazy module would import more if it were asked for an attribute in the usual way.
    files = {name: inspect.getattr_static(sys.modules[name], "__file__", None) for name in names}
    found = {Path(f).resolve(): sys.modules[n] for n, f in files.items() if isinstance(f, str)}
    own = (f for f in found if f.is_file() and not any(map(f.is_relative_to, libraries)))
    return {file: found[file] for file in sorted(own)}
