"""Measures a step's memory, sharded and in one process. The tests use it too."""

import gc
import weakref
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Counts the storages that operators return, for as long as they live, on any device.

    A kernel's own workspace is not seen.
    """

    def __init__(self):
        super().__init__()
        self.sizes = weakref.WeakKeyDictionary()
        self.peak = 0

    @property
    def now(self):
        return sum(self.sizes.values())

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and then its work on the local tensors
        result = func(*args, **(kwargs or {}))
        if new := set(_storages(result)) - set(_storages((args, kwargs))):
            self.sizes.update({storage: storage.nbytes() for storage in new})
            self.peak = max(self.peak, self.now)
        return result


def _storages(values):
    tensors = [t for t in tree_leaves(values) if type(t) in (torch.Tensor, torch.nn.Parameter)]
    return [t.untyped_storage() for t in tensors if t.layout == torch.strided and not t.is_meta]


class Measured(NamedTuple):
    loss: torch.Tensor
    saved: int  # bytes kept for backward, other than parameters
    peak: int  # the most bytes that the step had allocated at once


def measure(forward, parameters=()):
    """Runs `forward().backward()`, with the cyclic collector off."""
    saved = weakref.WeakSet()

    def note(tensor):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            saved.update(_storages(tensor._local_tensor if type(tensor) is DTensor else tensor))
            return tensor.detach()

    gc.disable()
    try:
        with LiveBytes() as live:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                loss = forward()
            kept = sum(storage.nbytes() for storage in set(saved) - set(_storages([*parameters])))
            loss.backward()
    finally:
        gc.enable()
    return Measured(loss.detach(), kept, live.peak)
