"""Finds out which network NCCL chose. Without RDMA it falls back to TCP, and says nothing."""

import os
import re
from tempfile import NamedTemporaryFile

import torch
import torch.distributed as dist

from galley.environment import environment
from galley.platform.base import Transport

LINES_SHOWN = 20


def connect_over_nccl(device: torch.device) -> Transport | None:
    """Runs the process's first collective, at which NCCL reads its settings and logs its choice."""
    if "NCCL_DEBUG" in os.environ:  # the user's own log is not ours to redirect
        return None
    with NamedTemporaryFile("r", prefix="galley-nccl-") as log:
        settings = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", "NCCL_DEBUG_FILE": log.name}
        try:
            with environment(settings):
                dist.all_reduce(torch.zeros(1, device=device))
        except RuntimeError as error:
            error.add_note(f"NCCL's log ends:\n{''.join(log.readlines()[-LINES_SHOWN:])}")
            raise
        chosen = re.search(r"Using network (.+)", log.read())
    return Transport(f"NCCL over {chosen[1]}", is_tcp=chosen[1] == "Socket") if chosen else None
