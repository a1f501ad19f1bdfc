from pathlib import Path
from typing import Annotated, Literal

import typer

from galley.cli.arguments import OutOption, require_empty
from galley.errors import InputError

Dtype = Literal["auto", "float32", "bfloat16"]


def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: OutOption,
    step: Annotated[int | None, typer.Option(help="A checkpoint; the newest by default.")] = None,
    dtype: Annotated[Dtype, typer.Option(help="auto is as in the run's model/.")] = "auto",
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write the LoRA adapter alone, for PEFT.")
    ] = False,
) -> None:
    """Write a run's weights as a Hugging Face folder."""
    require_empty(out)
    if adapter and dtype != "auto":
        raise InputError("--dtype has no effect with --adapter, which writes float32.")
    from galley.run.export import export_run, export_run_adapter

    if adapter:
        exported = export_run_adapter(run, out.resolve(), step)
    else:
        exported = export_run(run, out.resolve(), step, dtype)
    typer.echo(f"{out}: the {'adapter' if adapter else 'model'} after step {exported}.")
