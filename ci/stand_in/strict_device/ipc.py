"""Device memory that one process lends to another, through the host's shared memory."""

import pickle
from multiprocessing.reduction import ForkingPickler

from torch import Tensor
from torch.multiprocessing import reductions

from strict_device import memory
from strict_device.state import require, unchecked


def serve_ipc() -> None:
    reduce_on_host = reductions.reduce_tensor

    def reduce_tensor(tensor: Tensor):
        with unchecked():
            storage, place = memory.storage_of(tensor), memory.place_of(tensor)
            if place == memory.HOST:
                return reduce_on_host(tensor)
            memory.require_resident(tensor, "IPC")
            require(
                not storage.is_expandable,
                "sharing expandable segments needs pidfd_getfd, which containers deny",
            )
            handle = bytes(ForkingPickler.dumps(tensor))
        # As in torch's own arguments, the seventh is the number of the device.
        return _open, (handle, *[None] * 5, place.index)

    reductions.reduce_tensor = reduce_tensor


def _open(handle: bytes, *arguments) -> Tensor:
    with unchecked():
        return memory.put(pickle.loads(handle), memory.device(arguments[-1]))
