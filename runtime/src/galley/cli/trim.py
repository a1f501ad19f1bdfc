from typing import Annotated

import typer

from galley.cli.arguments import OutOption, require_empty
from galley.errors import InputError


def trim(
    model: Annotated[str, typer.Argument(help="A Hub id or a folder.")],
    out: OutOption,
    layers: Annotated[int | None, typer.Option(help="Keep this many layers.")] = None,
    params: Annotated[str | None, typer.Option(help="A budget such as 1B, met within 10%.")] = None,
    weights: Annotated[str, typer.Option(help="random, or cut from the real ones.")] = "random",
    tp: Annotated[int, typer.Option(min=1, help="Keep widths that divide by this.")] = 1,
    pp: Annotated[int, typer.Option(min=1, help="Keep layers for this many pipeline stages.")] = 1,
    ep: Annotated[int, typer.Option(min=1, help="Keep experts that divide by this.")] = 1,
    seed: Annotated[int, typer.Option(help="The seed of random weights.")] = 0,
    revision: Annotated[
        str | None, typer.Option(help="A Hub model's branch, tag or commit.")
    ] = None,
) -> None:
    """Write a small model of the same architecture."""
    from pydantic import ValidationError

    from galley.family.shrink import Division
    from galley.recipe.model import Trim

    if layers is None and params is None:
        raise InputError("Give --layers, --params or both.")
    try:
        size = Trim.model_validate({"layers": layers, "params": params, "weights": weights})
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Input ")
        raise InputError(f"--{problem['loc'][0]} {reason}, not {problem['input']!r}.") from None
    require_empty(out)
    from galley.model.source import SourceModel
    from galley.model.trim import trim_model

    division = Division(tp, pp, ep)
    trim_model(model, size, out.resolve(), revision=revision, seed=seed, division=division)
    typer.echo(f"{out}: {SourceModel.open(str(out)).describe()}; {size.weights} weights.")
