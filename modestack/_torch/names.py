"""What to call a function in a message, and what its name says of it."""

import functools
import inspect
import re
from types import MethodWrapperType

import torch.nn.functional as F

from modestack._torch import private_names
from modestack._torch.schemas import as_called, packet_of

with private_names():
    from torch._ops import HigherOrderOperator

_SUBMODULE = re.compile(r"^(linalg|fft|special)_")
_AUGMENTED = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
IN_PLACE_OPERATORS = frozenset({"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())})


@functools.lru_cache(maxsize=4096)
def is_in_place(name: str) -> bool:
    """Whether the function with this `__name__` writes into its first argument."""
    name = name.partition(".")[0]  # An operator's name ends in its overload.
    return name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def bare_name(func: object) -> str:
    """The name of `func` without its namespace or its overload."""
    if isinstance(func, MethodWrapperType):  # the getter or setter of a property
        return bare_name(getattr(func.__self__, "fget", func.__self__))
    return getattr(packet_of(func) or func, "__name__", type(func).__name__)


def name_of(func: object) -> str:
    """`func` as a user would write it."""
    func = as_called(func)
    if packet_of(func) is not None:
        return f"torch.ops.{func}"
    if isinstance(func, HigherOrderOperator):
        return f"torch.ops.{func.namespace}.{func.name()}"
    if isinstance(func, MethodWrapperType):  # the getter or setter of a property
        return name_of(func.__self__)
    if isinstance(func, property):
        return name_of(func.fget)
    if isinstance(func, type):
        return f"{func.__module__}.{func.__name__}"
    if not (inspect.isroutine(func) or inspect.isgetsetdescriptor(func)):
        return repr(func)
    name = func.__name__
    if func.__qualname__.startswith(("Tensor.", "TensorBase.")):
        return f"Tensor.{name}"
    module = getattr(func, "__module__", None) or "torch"
    if module != "torch" and getattr(F, name, None) is func:
        return f"F.{name}"
    if module.startswith(("torch._", "torch.functional")):
        return "torch." + _SUBMODULE.sub(r"\1.", name)
    return f"{module}.{name}"
