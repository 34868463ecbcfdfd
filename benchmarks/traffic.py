"""Counts what this rank sends and receives, forward and backward. The tests use it too."""

from collections import Counter

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NOT_MESSAGES = {"wait_tensor", "_wrap_tensor_autograd"}


class Traffic(TorchDispatchMode):
    """`bytes` and `messages` are counters by operator: "send", "recv", "allreduce" and so on."""

    def __init__(self):
        super().__init__()
        self.bytes = Counter()
        self.messages = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and then the collectives that it calls
        name = func.overloadpacket.__name__
        if "c10d" in func.namespace and name not in _NOT_MESSAGES:
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            name = name.strip("_").replace("all_reduce", "allreduce")
            self.bytes[name] += sum(tensor.nbytes for tensor in tensors)
            self.messages[name] += 1
        return func(*args, **(kwargs or {}))
