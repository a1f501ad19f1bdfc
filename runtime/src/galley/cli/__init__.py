"""Defines the `galley` command. Each subcommand imports heavy modules only when it runs."""

import io
import os
import sys
import traceback

import typer

from galley.cli import (
    data,
    doctor,
    evaluate,
    export,
    nightly,
    plan,
    recipes,
    report,
    submit,
    train,
    trim,
    verify,
)
from galley.credentials import redacted
from galley.errors import InputError, RunError
from galley.exhaustion import exhaustion

BAD_INPUT = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(train.train)
app.command()(plan.plan)
app.command()(data.data)
app.command()(verify.verify)
app.command()(submit.submit)
app.command("eval")(evaluate.evaluate)
app.command()(export.export)
app.command()(report.report)
app.command()(trim.trim)
app.command()(doctor.doctor)
app.add_typer(recipes.app, name="recipes")
app.add_typer(nightly.app, name="nightly")


@app.callback()
def describe() -> None:
    """Post-train language models with reinforcement learning."""


def main() -> None:
    # transformers would advertise GPU kernels, and draw a bar for every model that it loads.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # A platform loads its torch extension itself, and so can say plainly why one does not load.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample answer may hold any character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="galley")
    except (InputError, RunError) as error:
        print(redacted(f"Error: {error}"), file=sys.stderr)
        sys.exit(BAD_INPUT if isinstance(error, InputError) else 1)
    except Exception as error:
        plain = exhaustion("the command", "the driver", f"{type(error).__name__}: {error}")
        sys.exit(f"Error: {plain}" if plain else redacted(traceback.format_exc()))
