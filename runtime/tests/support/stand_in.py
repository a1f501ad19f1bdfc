"""What tests do in processes that run over a stand-in device."""

import subprocess
import sys
from pathlib import Path

from launch import stand_in_environment

ASCEND_LIBRARIES = Path(__file__).parents[3] / "ci/stand_in/libraries/ascend"


def on_stand_in(*arguments, vendor="ascend", path=(), **variables):
    """Runs Python in a process of its own, which detects the platform by itself."""
    inherited = stand_in_environment(vendor)
    del inherited["GALLEY_PLATFORM"]
    folders = [*path, inherited["PYTHONPATH"], Path(__file__).parents[1]]
    variables |= {"PYTHONPATH": ":".join(map(str, folders))}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=inherited | variables, capture_output=True, text=True)


def add_arguments_for_mindspeed_to_find(worker):
    sys.argv.extend(["--fp32-residual-connection", "--num-layers-at-start-in-bf16", "x", "--fp16"])


def operators_called(worker):
    from strict_device.kernels import calls

    return sorted(calls)


def verify(recipe, *overrides):
    """Prints the operators that the last rank called, and the checks that failed."""
    import galley
    from galley.ops.verify import comparison

    start = comparison.start_workers

    def start_and_watch(*arguments, **options):
        workers = start(*arguments, **options)
        if workers.distributed:
            workers.call("preparing", add_arguments_for_mindspeed_to_find)
        close = workers.close
        workers.close = lambda: (
            print(*workers.call("asking", operators_called)[-1], sep=","),
            close(),
        )
        return workers

    comparison.start_workers = start_and_watch
    verdict = comparison.verify(galley.load_recipe(recipe, overrides))
    assert " on ascend" in verdict.setting
    print("failed:", [check.name for check in verdict.checks if not check.passed])
    print(verdict, file=sys.stderr)
