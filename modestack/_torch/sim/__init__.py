"""A simulated accelerator in torch's one slot for out-of-tree backends.

A sim tensor is an ordinary strided tensor whose storage is really host memory, so views, autograd
and serialization are torch's own. A kernel checks CUDA's rules, then runs the cpu kernel on host
views of its arguments. torch cannot unregister a backend: nothing here is ever undone.
"""

import sys

import torch

from modestack._torch import private_names
from modestack._torch.sim import backward, generator, kernels, memory, memory_stats, runtime

with private_names():
    from torch._C import _get_privateuse1_backend_name
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_FREE_SLOT = "privateuseone"


def is_enabled() -> bool:
    return sys.modules.get("torch.sim") is runtime


def slot_holder() -> str | None:
    """The name of the backend in the out-of-tree slot, if there is one."""
    name = _get_privateuse1_backend_name()
    return name if name != _FREE_SLOT or hasattr(torch, _FREE_SLOT) else None


def enable() -> None:
    """Registers sim, and fills in each part that torch lacks for a backend written in Python."""
    _setup_privateuseone_for_python_backend("sim", runtime, device_guard=backward.Guard())
    backward.take_over_engine()
    runtime.take_over_accelerator()
    generator.take_over_generator_class()
    memory.take_over_storages()
    memory_stats.take_over_accelerator()
    kernels.register()
    if torch.distributed.is_available():
        from modestack._torch.sim import simccl

        simccl.register()
