"""The state of an emulated machine: where each tensor lies, and what its GPUs were asked to do."""

import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, fields

import torch

# A place is a GPU's index, or one of these.
HOST = "cpu"
UNDECIDED = "undecided"  # made by a backward formula, whose choice of device cannot be seen

# By the id of a storage. It outlives a machine, as a cached tensor does.
_places = {}


@dataclass
class Counts:
    launches: int = 0  # operators that run on a GPU, without views and allocations
    syncs: int = 0  # waits for a result: `item`, `nonzero`, a blocking download, `synchronize`
    uploads: int = 0  # copies from the host
    blocking_uploads: int = 0  # those without `non_blocking`, which also wait for the stream
    downloads: int = 0  # copies to the host
    peer_copies: int = 0  # copies between GPUs
    operators: Counter = field(default_factory=Counter)  # launches, by operator
    devices: Counter = field(default_factory=Counter)  # launches, by GPU
    attention: Counter = field(default_factory=Counter)  # SDPA calls, by CUDA's choice of kernel

    def __sub__(self, earlier):
        return Counts(*(getattr(self, x.name) - getattr(earlier, x.name) for x in fields(self)))

    def snapshot(self):
        """For the counts of one part of a job: `counts - snapshot`."""
        return self - Counts()


def is_gpu(place):
    return isinstance(place, int)


class Machine:
    def __init__(self, devices, memory, bf16):
        self.devices, self.memory, self.bf16 = devices, memory, bf16
        self.counts = Counts()
        self.current = 0
        self.allocated, self.peak = Counter(), Counter()
        self.creating_on = UNDECIDED  # the place of a tensor that is made from no other

    def named(self, device=None):
        """The place that a `device` argument names."""
        if isinstance(device, str):
            device = torch.device(device)
        if isinstance(device, torch.device):
            if device.type != "cuda":
                return HOST
            device = device.index
        if device is not None and device >= self.devices:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.current if device is None else device

    def place(self, tensor):
        """Places belong to storages, so that views and parameters follow them."""
        with torch._C.DisableTorchFunction():
            return _places.get(id(tensor.untyped_storage()), (HOST,))[0]

    def put(self, tensor, place):
        with torch._C.DisableTorchFunction():
            storage = tensor.untyped_storage()
            if tensor.is_meta or _places.get(id(storage), (HOST,))[0] == place:
                return
        key, size = id(storage), storage.nbytes()

        def forget(_):
            del _places[key]
            self.allocated[place] -= size

        _places[key] = place, weakref.ref(storage, forget)
        self.allocated[place] += size
        self.peak[place] = max(self.peak[place], self.allocated[place])

    @contextmanager
    def creating(self, place):
        earlier, self.creating_on = self.creating_on, place
        try:
            yield
        finally:
            self.creating_on = earlier

    def launch(self, name, gpu):
        self.counts.launches += 1
        self.counts.operators[name] += 1
        self.counts.devices[gpu] += 1

    def transfer(self, source, target, blocking=True):
        if is_gpu(source) and is_gpu(target):
            self.counts.peer_copies += source != target
        elif is_gpu(source) and target == HOST:
            self.counts.downloads += 1
            self.counts.syncs += blocking
        elif is_gpu(target) and source == HOST:
            self.counts.uploads += 1
            self.counts.blocking_uploads += blocking
