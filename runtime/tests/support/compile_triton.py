"""Compiles Galley's Triton kernels to machine code with no GPU, and prints each one's name.

The arguments are those of real launches, so Triton specialises the kernels as it would in a run.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from galley.platform.kernels import triton_kernels

launch = triton.JITFunction.run


def compile_only(kernel, *args, warmup, **kwargs):
    compiled = launch(kernel, *args, warmup=True, **kwargs)
    assert compiled.asm["cubin"]
    print(compiled.name, f"sm_{compiled.metadata.target.arch}")


def compile_for(capability, dtype, width):
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its kernels apart by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    matrix, by_row = torch.empty(3, width, dtype=dtype), torch.empty(3)
    triton_kernels.softmax_sums(torch.empty(3, 4)[:, :3], matrix, 1.0)
    triton_kernels.logit_gradient(matrix, 1.0, *[by_row] * 4, by_row.long())
    triton_kernels.swiglu(matrix, matrix, matrix)
    triton_kernels.swiglu_gradient((matrix, matrix), matrix, matrix, matrix)
    heads = torch.empty(3, 1 if width % 2 else 8, width, dtype=dtype)
    triton_kernels.rotary(heads, heads, matrix[:, :128], matrix[:, :128], 1.0)


if __name__ == "__main__":
    triton.JITFunction.run = compile_only
    compile_for(90, torch.bfloat16, 128)
    compile_for(80, torch.bfloat16, 256)
    compile_for(80, torch.float32, 131)  # unaligned rows, and one head
