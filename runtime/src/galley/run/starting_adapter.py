"""Keeps a copy of `lora.path` in the run folder, since another trainer's checkpoints come and go.

A checkpoint has the adapter's values, but not its ranks and alphas, nor the reference's values.
"""

import logging
import shutil
from pathlib import Path

from galley.files import file_digest
from galley.plan.peft_folder import CONFIG_FILE, TENSOR_FILE
from galley.recipe import Recipe
from galley.run.folder import RunFolder
from galley.run.written import WrittenFolder

logger = logging.getLogger(__name__)

FILES = (CONFIG_FILE, TENSOR_FILE)


def keep_starting_adapter(recipe: Recipe, folder: RunFolder) -> None:
    if recipe.lora.path and (given := Path(recipe.lora.path)) != folder.starting_adapter:
        with WrittenFolder(folder.starting_adapter).replacing() as scratch:
            for name in FILES:
                shutil.copyfile(given / name, scratch / name)


def warn_of_other_starting_adapter(recipe: Recipe, folder: RunFolder) -> None:
    """Warns if `lora.path` is still there, and no longer what the run started from."""
    if not (recipe.lora.path and folder.has_begun and folder.starting_adapter.is_dir()):
        return
    given, kept = Path(recipe.lora.path), folder.starting_adapter
    present = [name for name in FILES if (given / name).exists()]
    if any(file_digest(given / name) != file_digest(kept / name) for name in present):
        logger.warning(
            "%s has changed since this run started from it. The run goes on with its own copy, "
            "%s. To start from the new adapter, choose another run.dir or pass --fresh.",
            given,
            kept,
        )
