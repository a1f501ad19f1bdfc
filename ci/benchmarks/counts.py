"""Prints the counts of one stand-in device: the tables, or one recipe's counts line by line.

hatch run stand-in cuda python ci/benchmarks/counts.py qwen3/tiny trainer.backend=megatron
"""

import argparse
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from counting import Counted, added, counted, recipe_of, workers_of
from galley.cluster.group import WorkerGroup
from galley.errors import InputError
from galley.family.tensors import count_parameters
from galley.platform import detect_platform
from strict_device.collectives import KINDS
from strict_device.tally import Tally

# Qwen3.8 repeats three Gated DeltaNet layers and one of attention.
LAYERS = {"qwen2_5": 2, "qwen3": 2, "qwen3_moe": 2, "qwen3_8": 4}
TWO_RANKS = "cluster.devices_per_node=2"
MEGATRON = [TWO_RANKS, "trainer.backend=megatron"]
LAYOUTS = {
    "one rank": [],
    "Megatron DP2": MEGATRON,
    "FSDP2 DP2": [TWO_RANKS],
    "Megatron TP2": [*MEGATRON, "trainer.tp=2"],
    "Megatron CP2": [*MEGATRON, "trainer.cp=2"],
    "Megatron EP2": [*MEGATRON, "trainer.ep=2"],
}
MICROBATCHES = 4
NOTES = f"""\
  These were counted on a CPU, for tiny models under GRPO, after a first update. They are those of
  the rank that waited most, or else of the first, which under CP holds only the prompt.
  A micro-batch is a prompt with 4 responses, forward and backward. "First" is a trainer call of one
  micro-batch, "next" is what each further one adds, and "a layer" is what one more layer adds.
  A decoded token is one step of 8 samples. An update is {MICROBATCHES} micro-batches on each rank
  and the optimizer's step. A collective's bytes are its input's or its output's, whichever is more.
  With "no room", memory does not let FSDP2 keep whole weights and gradients between micro-batches.
  A call is an operator, a fused kernel, a copy, a collective or a graph's replay. Views and empty
  tensors are none. The launches and waits inside a vendor's kernel are not seen."""


def print_tables() -> None:
    passes, updates, tokens = [], [], []
    for layout, workers in _layouts():
        for family, layers in LAYERS.items():
            if "EP" in layout and "moe" not in family:
                continue
            case, keys = [family, layout], LAYOUTS[layout]
            shallow, deep = (recipe_of(f"{family}/tiny", n, keys) for n in (layers, 2 * layers))
            with counted(shallow, workers) as model:
                first, several, step = _count_update(model)
                token = None if keys else model.decoded_token()
                parameters = count_parameters(model.trainer.spec.source.tensors)
            with counted(deep, workers) as model:
                model.warm_up()
                layer = added(model.accumulate(1), first, layers)
                if token:
                    tokens.append([family, layers, *_token_row(token, model, layers)])
            tallies = first, added(several, first, MICROBATCHES - 1), layer
            waits = [tally.waits.total() for tally in tallies]
            passes.append([*case, layers, *waits, *(tally.launches.total() for tally in tallies)])
            if keys:
                updates.append([*case, parameters, *_collectives(several, step)])
            if "FSDP2" in layout:
                with counted(shallow, workers, has_room=False) as model:
                    cells = _collectives(*_count_update(model)[1:])
                updates.append([family, f"{layout}, no room", parameters, *cells])
    print(f"  On the {os.environ['GALLEY_STAND_IN']} stand-in")
    columns = ["waits: first", "next", "a layer", "calls: first", "next", "a layer"]
    _print_table(["A micro-batch", "", "layers", *columns], passes)
    columns = ["waits", "a layer", "host's calls", "a layer", "in the graph", "a layer"]
    _print_table(["A decoded token", "layers", *columns], tokens)
    _print_table(["An update: calls, kB", "", "parameters", *KINDS.values(), "other"], updates)
    print(NOTES, flush=True)


def _layouts() -> Iterator[tuple[str, WorkerGroup]]:
    """Yields each layout with its ranks, which start slowly and so are reused if possible."""
    can_mix = detect_platform().can_mix_megatron_layouts
    with ExitStack() as stack:
        workers = None
        for layout, keys in LAYOUTS.items():
            if not (workers and workers.distributed and (can_mix or "FSDP2" in layout)):
                stack.close()
                workers = stack.enter_context(workers_of(recipe_of("qwen3_moe/tiny", 2, keys)))
            yield layout, workers


def _count_update(model: Counted) -> tuple[Tally, Tally, Tally]:
    """Counts a call of one micro-batch, a call of several, and the step after the latter."""
    model.warm_up()
    first = model.accumulate(1)
    model.step()
    return first, model.accumulate(MICROBATCHES), model.step()


def _token_row(token: Tally, deeper: Counted, more_layers: int) -> list[float]:
    layer = added(deeper.decoded_token(), token, more_layers)
    fields = ("waits", "launches", "replayed")
    return [getattr(tally, field).total() for field in fields for tally in (token, layer)]


def _collectives(passes: Tally, step: Tally) -> list[str]:
    calls = passes.collective_calls + step.collective_calls
    sizes = passes.collective_bytes + step.collective_bytes
    cells = []
    for kinds in [*([kind] for kind in KINDS.values()), calls.keys() - KINDS.values()]:
        count, size = (sum(counter[kind] for kind in kinds) for counter in (calls, sizes))
        cells.append(f"{count}, {size / 1000:.0f}" if count else "-")
    return cells


def _print_table(header: list[str], rows: list[list]) -> None:
    rows = sorted(rows, key=lambda row: list(LAYERS).index(row[0]))
    cells = [
        header,
        *([c if isinstance(c, str) else f"{round(c, 1):.8g}" for c in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    names = 1 if header[1] else 2
    for row in cells:
        pairs = enumerate(zip(row, widths, strict=True))
        print("  ", *(c.ljust(w) if n < names else c.rjust(w + 1) for n, (c, w) in pairs))
    print()


def print_case(name: str, keys: Sequence[str], layers: int, decodes: bool) -> None:
    recipe = recipe_of(name, layers, keys)
    with workers_of(recipe) as workers, counted(recipe, workers) as model:
        if decodes:
            tallies = {"A decoded token": model.decoded_token()}
        else:
            titles = "One micro-batch", f"{MICROBATCHES} micro-batches", "The optimizer's step"
            tallies = dict(zip(titles, _count_update(model), strict=True))
    for title, tally in tallies.items():
        print(title)
        for field, counter in tally._asdict().items():
            if counter:
                print(f"  {field.replace('_', ' ')}: {counter.total():.10g}")
                print("   ", _listed(counter, "\n    " if field == "waits" else ", "))


def _listed(counter: Counter[str], separator: str) -> str:
    return separator.join(f"{count:.10g} {name}" for name, count in counter.most_common())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?", help="a tiny recipe, such as qwen3/tiny")
    parser.add_argument("keys", nargs="*", help="the recipe's overrides")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--decode", action="store_true", help="count a decoded token instead")
    options = parser.parse_intermixed_args()
    try:
        if options.recipe:
            print_case(options.recipe, options.keys, options.layers, options.decode)
        else:
            print_tables()
    except InputError as error:
        parser.error(str(error))
