import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorPeak(TorchDispatchMode):
    """The most bytes that the storages of all tensors made under it held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.now, self.peak = set(), 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if (key := storage._cdata) not in self.live:
                    self.live.add(key)
                    self.now += storage.nbytes()
                    weakref.finalize(storage, self.release, key, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def release(self, key, size):
        self.live.discard(key)
        self.now -= size
