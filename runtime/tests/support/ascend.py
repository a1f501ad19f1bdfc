"""What tests do in processes that have the Ascend stand-ins on their path."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

STAND_INS = Path(__file__).parents[3] / "ci/ascend_stand_in"


def on_stand_in(*arguments, path=(), **variables):
    """Runs Python in a process of its own, since the stand-ins patch torch for good."""
    folders = [*path, STAND_INS, Path(__file__).parents[1], os.environ.get("PYTHONPATH", "")]
    inherited = {name: value for name, value in os.environ.items() if name != "GALLEY_PLATFORM"}
    variables |= {"PYTHONPATH": ":".join(map(str, folders)), "PYTHONWARNINGS": "ignore"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=inherited | variables, capture_output=True, text=True)


class _NoFloat64(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            raise TypeError(f"{function} made a float64 tensor on the device")
        return result


def prepare_worker(worker):
    sys.argv.extend(["--fp32-residual-connection", "--num-layers-at-start-in-bf16", "x", "--fp16"])
    _NoFloat64().__enter__()


def operators_called(worker):
    from torch_npu.operators import CALLS

    return sorted(CALLS)


def verify(recipe, *overrides):
    """Prints the operators that the last rank called, and the checks that failed."""
    import galley
    from galley.verify import comparison

    start = comparison.start_workers

    def start_and_watch(*arguments, **options):
        workers = start(*arguments, **options)
        if workers.distributed:
            workers.call("preparing", prepare_worker)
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
