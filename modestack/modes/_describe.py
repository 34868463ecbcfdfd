"""What was called, with what, and from where."""

import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch.nn.functional as F

import modestack as ms
from modestack._torch.dynamo import constant
from modestack._torch.frames import frames


@functools.lru_cache(maxsize=1024)
def name_of(func: Any) -> str:
    """`func` as a user would write it."""
    if not inspect.isroutine(func):
        return f"torch.ops.{func}" if hasattr(func, "__name__") else str(func)
    name = func.__name__
    if func.__qualname__.startswith(("Tensor.", "TensorBase.")):
        return f"Tensor.{name}"
    module = getattr(func, "__module__", None) or "torch"
    if module != "torch" and getattr(F, name, None) is func:
        return f"F.{name}"
    if module.startswith(("torch._", "torch.functional")):
        return "torch." + re.sub(r"^(linalg|fft|special)_", r"\1.", name)
    return f"{module}.{name}"


def is_attribute(call: ms.Call) -> bool:
    """Whether the call only reads or sets a property, such as `x.shape`."""
    return getattr(call.func, "__name__", "") in ("__get__", "__set__", "__delete__")


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def _callers() -> Iterator[tuple[str, CodeType, int]]:
    """The frames that led to the call being handled, less the layers that only passed it on."""
    proceeding = False
    for module, code, line in frames():
        if module.startswith("modestack."):
            proceeding = code is ms.Call.proceed.__code__
        elif proceeding or code.co_name in ("__torch_function__", "handle_torch_function"):
            proceeding = False
        else:
            yield module, code, line


@constant
def caller() -> str:
    """The function that made the call being handled, as "module:name"."""
    return next((f"{module}:{code.co_name}" for module, code, _ in _callers()), ":")


def users_line() -> str:
    """The innermost line outside torch that led to the call being handled."""
    for module, code, line in _callers():
        if module.partition(".")[0] != "torch":
            return f"{code.co_filename}:{line}"
    return "?"
