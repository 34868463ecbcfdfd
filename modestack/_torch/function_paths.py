"""Naming a torch function in a pickle.

Pickle refuses operators, properties such as `Tensor.shape`, and functions that torch makes inside
another, such as `F.max_pool2d`. cloudpickle copies the last kind, and no call reaches a mode as the
copy. So we store the path by which a program would get at the function.
"""

import pkgutil
from types import GetSetDescriptorType, MethodWrapperType

import torch
import torch.nn.functional as F

from modestack._torch import private_names
from modestack._torch.schemas import as_called, packet_of

with private_names():
    from torch._ops import HigherOrderOperator

_NAMESPACES = {"torch:": torch, "torch.nn.functional:": F, "torch:Tensor.": torch.Tensor}


def to_path(func: object) -> object:
    """The path of `func` as a string, or `func` itself if pickle is to find it."""
    func = as_called(func)
    if isinstance(func, HigherOrderOperator):
        return f"{type(func).__module__}:torch.ops.{func.namespace}.{func.name()}"
    if packet_of(func) is not None:
        return f"torch:ops.{func}"
    if isinstance(func, MethodWrapperType):
        owner = to_path(func.__self__)
        return f"{owner}.{func.__name__}" if isinstance(owner, str) else func
    if isinstance(func, GetSetDescriptorType):
        return f"torch:Tensor.{func.__name__}"
    for prefix, namespace in _NAMESPACES.items():
        for name, value in list(vars(namespace).items()):
            if value is func:
                return prefix + name
    return func


def from_path(path: object) -> object:
    return pkgutil.resolve_name(path) if isinstance(path, str) else path
