"""Keeps a copy of `lora.path` in the run folder, since another trainer's checkpoints come and go.

A checkpoint has the adapter's values, but not its ranks and alphas, nor the reference's values.
"""

import shutil
from pathlib import Path

from galley.errors import InputError
from galley.files import file_digest
from galley.plan.peft_folder import CONFIG_FILE, TENSOR_FILE
from galley.recipe import Recipe
from galley.run.folder import RunFolder
from galley.run.written import WrittenFolder

FILES = (CONFIG_FILE, TENSOR_FILE)


def keep_starting_adapter(recipe: Recipe, folder: RunFolder) -> None:
    if recipe.lora.path and (given := Path(recipe.lora.path)) != folder.starting_adapter:
        with WrittenFolder(folder.starting_adapter).replacing() as scratch:
            for name in FILES:
                shutil.copyfile(given / name, scratch / name)


def refuse_other_starting_adapter(recipe: Recipe, folder: RunFolder) -> None:
    """Raises InputError if `lora.path` is still there, and no longer what the run started from."""
    if recipe.lora.path and folder.has_begun and folder.starting_adapter.is_dir():
        for file in (Path(recipe.lora.path, name) for name in FILES):
            if file.exists() and file_digest(file) != file_digest(
                folder.starting_adapter / file.name
            ):
                raise InputError(
                    f"{file} has changed since the run in {folder.path} started from it. Restore "
                    "it, choose another run.dir, or pass --fresh to set that run aside."
                )
