"""Runs a command, and all that it starts, over a strict stand-in for a vendor's devices."""

import argparse
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import NamedTemporaryFile

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
VENDORS = ("cuda", "ascend")
SITES_SHOWN = 5


def stand_in_environment(vendor: str, *, real_fla: bool = False) -> dict[str, str]:
    """Returns this process's variables, with those that put a new process on the stand-in."""
    libraries = _fla_and_triton() if real_fla else HERE / "libraries" / vendor
    folders = [HERE, libraries, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        **os.environ,
        "GALLEY_STAND_IN": vendor,
        "GALLEY_PLATFORM": vendor,
        "GALLEY_REHEARSAL_PLATFORM": vendor,
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        # Libraries warn on import of each accelerator package that they do without.
        "PYTHONWARNINGS": os.environ.get("PYTHONWARNINGS", "ignore"),
        "TORCH_COMPILE_DISABLE": "1",
        "TRITON_INTERPRET": str(int(real_fla)),
    }


def _fla_and_triton() -> Path:
    """Installs both at the NVIDIA stack's versions, apart from the torch that pins its own."""
    lock = (ROOT / "ci/stacks/cuda.txt").read_text()
    pins = re.findall(r"(?m)^(?:fla-core|triton)==\S+", lock)
    folder = ROOT / ".venv-kernels" / "+".join([sys.implementation.cache_tag, *pins])
    if not folder.exists():
        partial = f"{folder}.{os.getpid()}"
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", partial]
        subprocess.run([*pip, *pins], check=True)
        Path(partial).rename(folder)
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(prog="hatch run stand-in", description=__doc__)
    parser.add_argument(
        "--real-fla",
        action="store_true",
        help="for cuda: run Galley's and flash-linear-attention's Triton kernels, interpreted",
    )
    parser.add_argument("vendor", choices=VENDORS)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command or options.command[0].startswith("-"):
        parser.error("the vendor is followed by a command, as in: cuda galley train qwen3/tiny")
    if options.real_fla and options.vendor != "cuda":
        parser.error("--real-fla has no effect on ascend, whose fla_npu needs the NPU")
    variables = stand_in_environment(options.vendor, real_fla=options.real_fla)
    with NamedTemporaryFile("r", prefix="stand-in-waits-") as log:
        try:
            process = subprocess.Popen(
                options.command, env=variables | {"STAND_IN_WAITS": log.name}
            )
        except OSError as error:
            parser.error(f"{options.command[0]} cannot be started: {error.strerror}")
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command too
        signal.signal(signal.SIGTERM, lambda number, frame: process.send_signal(number))
        status = process.wait()
        waits = Counter(log.read().splitlines())
    lines = [f"  {count:8,} {site}" for site, count in waits.most_common(SITES_SHOWN)]
    summary = (
        f"This ran on the CPU, over the {options.vendor} stand-in: {waits.total():,} host waits."
    )
    print(summary, *lines, sep="\n", file=sys.stderr)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
