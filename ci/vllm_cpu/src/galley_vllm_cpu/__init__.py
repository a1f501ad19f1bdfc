"""vLLM's CPU platform, with plain torch in place of the compiled kernels that its wheel lacks."""

import sys
from importlib.abc import MetaPathFinder
from typing import Any


def platform_class() -> str:
    return "galley_vllm_cpu.platform.PlainTorchPlatform"


def let_torchvision_import() -> None:
    """Runs as Python starts, since transformers and vLLM both import torchvision."""
    sys.meta_path.insert(0, _OperatorDeclarer())


class _OperatorDeclarer(MetaPathFinder):
    """Beside a CPU torch, torchvision's library does not load, and its import needs two names."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name == "torchvision._meta_registrations":
            import torch

            schema = "(Tensor boxes, Tensor scores, float threshold) -> Tensor"
            for operator in ("nms", "qnms"):
                if not hasattr(torch.ops.torchvision, operator):
                    torch.library.define(f"torchvision::{operator}", schema)
