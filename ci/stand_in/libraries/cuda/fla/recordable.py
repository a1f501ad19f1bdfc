"""Launches a kernel that has no gradient, as decoding does, so that a graph can record it."""

from collections.abc import Callable

from torch import Tensor

from strict_device.triton_launches import launch_kernel


def launch(reference: Callable[..., Tensor], like: Tensor, *args, **kwargs) -> Tensor:
    """Returns the result of `reference`, which has the shape and dtype of `like`."""

    def write(output: Tensor, *args, **kwargs) -> None:
        output.copy_(reference(*args, **kwargs))

    output = like.new_empty(like.shape)
    launch_kernel(reference.__name__, write, output, *args, **kwargs)
    return output
