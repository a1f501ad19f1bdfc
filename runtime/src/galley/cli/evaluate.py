import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from tempfile import gettempdir
from typing import Annotated

import typer

from galley.cli.arguments import FamilyOption, require_empty
from galley.errors import InputError, explaining_os_errors
from galley.journal import with_nulls

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE | RUN] [key=value ...]",
        help="A recipe or a run folder; then any overrides, such as validation.samples=32.",
        show_default=False,
    ),
]


def evaluate(
    arguments: Arguments = None,
    family: FamilyOption = None,
    step: Annotated[
        int | None, typer.Option(min=0, help="A checkpoint of RUN. 0 is its starting model.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Evaluate this folder or Hub model instead.")
    ] = None,
    adapter: Annotated[
        str | None, typer.Option(help="Put this PEFT adapter on the starting model, or --model.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new folder for the result. By default, one in evals/.")
    ] = None,
    compare: Annotated[
        tuple[Path, Path] | None,
        typer.Option(metavar="A B", help="Compare two results, prompt by prompt."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Evaluate a recipe's model, a run's trained one or any other, or compare two results."""
    if compare:
        if arguments or any(each is not None for each in (family, step, model, adapter, out)):
            raise InputError("--compare takes two results, and no other argument but --json.")
        _print_comparison(*compare, as_json=as_json)
        return
    from galley.cli.evaluated_recipe import evaluated_recipe

    if "" in (model, adapter):
        raise InputError("--model and --adapter each need a name, and one is empty.")
    if out:
        require_empty(out)
    recipe, run = evaluated_recipe(arguments or [], family, model, adapter)
    from galley.cli.evaluation_text import evaluation_lines
    from galley.ops.evaluate import ModelChoice, evaluate_recipe
    from galley.ops.evaluation import read_evaluation

    choice = ModelChoice(step, bool(model), adapter and _absolute_if_local(adapter))
    of_run = run and f"{run.path.resolve().name}-step-{choice.step_of(run)}"
    name = (
        choice.adapter
        or (model and recipe.model.path)
        or of_run
        or recipe.lora.path
        or recipe.model.path
    )
    with nullcontext(out) if out else _new_folder(Path(name)) as out:
        metrics = evaluate_recipe(recipe, run, choice, out)
    if as_json:
        typer.echo(json.dumps(with_nulls(metrics)))
    else:
        typer.echo("\n".join([*evaluation_lines(read_evaluation(out)), ""]))
    typer.echo(f"The result and every answer are in {out}", err=as_json)


def _print_comparison(first: Path, second: Path, *, as_json: bool) -> None:
    from galley.cli.evaluation_text import comparison_json, comparison_lines
    from galley.ops.comparison import compare

    comparison = compare(first, second)
    for warning in comparison.warnings:
        typer.echo(f"Warning: {warning}", err=True)
    lines = [json.dumps(comparison_json(comparison))] if as_json else comparison_lines(comparison)
    typer.echo("\n".join(lines))


def _absolute_if_local(name: str) -> str:
    """Makes the path of a local folder absolute, since workers may start elsewhere."""
    return str(Path(name).resolve()) if os.path.exists(name) else name  # noqa: PTH110


@contextmanager
def _new_folder(model: Path) -> Iterator[Path]:
    """Makes a folder that is named for the model, at once, so that no other evaluation takes it."""
    # A run can be evaluated from a working directory that is read-only.
    parent = Path("evals") if os.access(".", os.W_OK) else Path(gettempdir(), "galley-evals")
    parts = model.parts[-2:] if model.name in ("model", "adapter") else [model.name]
    name = re.sub(r"[^\w.-]", "-", "-".join(parts)).strip(".-") or "model"
    with explaining_os_errors(f"{parent} cannot be written, so pass --out"):
        parent.mkdir(exist_ok=True)
        for number in count(1):
            with suppress(FileExistsError):
                (folder := parent / (f"{name}-{number}" if number > 1 else name)).mkdir()
                break
    try:
        yield folder
    finally:
        with suppress(OSError):  # they are empty only after a failure
            folder.rmdir()
            parent.rmdir()
