"""Importing this patches torch and Megatron."""

import logging
import sys
from functools import wraps
from types import ModuleType

import torch
import torch.distributed as dist

from strict_device import runtime
from strict_device.state import process

if "megatron.core" in sys.modules:
    raise RuntimeError("Megatron has already bound the names that MindSpeed would replace.")

# `--some-option value` on the command line becomes a setting of every TransformerConfig.
ARGUMENTS = {
    option[2:].replace("-", "_"): value
    for option, value in zip(sys.argv[1:], [*sys.argv[2:], True], strict=False)
    if option.startswith("--")
}


def repatch(args):
    if parallel_state.model_parallel_is_initialized():
        raise RuntimeError("repatch comes before initialize_model_parallel.")
    ARGUMENTS.update(args)


class FusedAdam(torch.optim.Optimizer):
    """It counts steps in the group, not in each parameter's state."""

    def __init__(
        self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, adam_w_mode=False
    ):
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            (beta1, beta2), lr = group["betas"], group["lr"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                mean = state.setdefault("exp_avg", torch.zeros_like(weight))
                square = state.setdefault("exp_avg_sq", torch.zeros_like(weight))
                mean.lerp_(weight.grad, 1 - beta1)
                square.lerp_(weight.grad.square(), 1 - beta2)
                spread = (square / (1 - beta2**step)).sqrt() + group["eps"]
                weight.mul_(1 - lr * group["weight_decay"])
                weight.sub_(lr * mean / (1 - beta1**step) / spread)


def _around(owner, name):
    def replace(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))

    return replace


@_around(torch.Tensor, "view")
def _view_of_a_copy(view, tensor, *args, **kwargs):
    return view(tensor.contiguous(), *args, **kwargs)


@_around(dist, "all_reduce")
def _lose_float64(all_reduce, tensor, *args, **kwargs):
    return all_reduce(tensor.float() if tensor.dtype == torch.float64 else tensor, *args, **kwargs)


logging.basicConfig(level=logging.INFO, stream=sys.stdout, force=True)
torch.compile = lambda function=None, **options: function or (lambda decorated: decorated)
sys.modules["apex"] = ModuleType("apex")
sys.modules["apex.optimizers"] = optimizers = ModuleType("apex.optimizers")
optimizers.FusedAdam, optimizers.FusedSGD = FusedAdam, torch.optim.SGD
# torch_npu's transfer_to_npu makes all that is called cuda mean the NPU.
process.aliases.add("cuda")
runtime.serve_as(torch.cuda)

from megatron.core import parallel_state  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402


@_around(TransformerConfig, "__init__")
def _with_arguments(initialize, config, **settings):
    leaked = {k: v for k, v in ARGUMENTS.items() if k in TransformerConfig.__dataclass_fields__}
    initialize(config, **leaked | settings)


@_around(parallel_state, "initialize_model_parallel")
def _as_repatched(initialize, *args, context_parallel_size=1, **kwargs):
    if context_parallel_size != ARGUMENTS.get("context_parallel_size", 1):
        raise RuntimeError("MindSpeed was not repatched with this context_parallel_size.")
    if not ARGUMENTS.get("use_flash_attn"):
        raise RuntimeError("Without use_flash_attn it needs micro_batch_size and seq_length.")
    initialize(*args, context_parallel_size=context_parallel_size, **kwargs)
