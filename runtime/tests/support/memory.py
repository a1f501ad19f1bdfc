"""Measures the memory of tensors, and the bytes of collectives, by watching every operator."""

import weakref
from collections import Counter

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from galley.trainer.offloading import Offloader
from galley.weights import exchange


class TensorPeak(TorchDispatchMode):
    """The most bytes that the storages of all tensors made under it held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:  # it comes back as operators on the local tensors
            return NotImplemented
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
                self.note(tensor.untyped_storage())
        return result

    def note(self, storage):
        if (key := storage._cdata) not in self.sizes:
            weakref.finalize(storage, self.release, key)
        self.now += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.now)

    def release(self, key):
        self.now -= self.sizes.pop(key)


class LargestNew(TorchDispatchMode):
    """The size of the largest result that is neither a view nor written in place."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and not function._schema.returns[0].alias_info:
            self.elements = max(self.elements, result.numel())
        return result


class RankMeter(TensorPeak):
    """Also follows the storages that FSDP2 and offloading resize, and counts collectives.

    Beside a device, the buffers that offloading fills would be in host memory. They count as
    `host`, and not towards the peak.
    """

    def __init__(self):
        super().__init__()
        self.host, self.host_storages, self.collectives = 0, weakref.WeakSet(), Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            # A gather or a scatter moves the difference between the whole and the rank's own part.
            sizes = [sum(t.nbytes for t in tree_leaves(a) if torch.is_tensor(t)) for a in args[:2]]
            self.collectives[function.__name__] += abs(sizes[0] - sizes[1])
        return super().__torch_dispatch__(function, types, args, kwargs)

    def note(self, storage):
        if storage not in self.host_storages:
            super().note(storage)

    def __enter__(self):
        resize, reserve = self.originals = torch.UntypedStorage.resize_, Offloader._reserve

        def resize_and_note(storage, size):
            resize(storage, size)
            self.note(storage)
            return storage

        def reserve_on_host(offloader, total):
            with torch._C._DisableTorchDispatch():
                reserve(offloader, total)
            self.host_storages.update(slab.untyped_storage() for slab in offloader._slabs)
            self.host = max(self.host, sum(storage.nbytes() for storage in self.host_storages))

        torch.UntypedStorage.resize_, Offloader._reserve = resize_and_note, reserve_on_host
        return super().__enter__()

    def __exit__(self, *error):
        torch.UntypedStorage.resize_, Offloader._reserve = self.originals
        return super().__exit__(*error)


def use_rounds_of(size, worker):
    exchange.SYNC_BUCKET_BYTES = size


def start_meter(worker):
    worker.objects["meter"] = RankMeter().__enter__()


def stop_meter(worker):
    worker.objects.pop("meter").__exit__(None, None, None)


def read_meter(worker):
    """Returns what the rank's meter saw since the last reading."""
    meter = worker.objects["meter"]
    reading = {name: getattr(meter, name) for name in ("now", "peak", "host")}
    reading["collectives"] = dict(meter.collectives)
    meter.peak = meter.now
    meter.collectives.clear()
    return reading
