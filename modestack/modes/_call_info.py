"""What was called, with what, and from where."""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F

import modestack as ms
from modestack._torch.dynamo import constant
from modestack._torch.frames import frames, line_of, mode_and_function

_GO_BETWEENS = ("modestack.", "torch.overrides", "torch.utils._contextlib")
_HELPERS = 32  # how many frames deep a layer may be when it passes a call on


@functools.lru_cache(maxsize=1024)
def name_of(func: Any) -> str:
    """`func` as a user would write it."""
    if isinstance(func, type):
        return f"{func.__module__}.{func.__name__}"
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


def _callers() -> Iterator[tuple[str, Any]]:
    """The frames that led to the call being handled, less the layers that only passed it on.

    A layer passes a call on with `proceed`, or by calling the same function again. The second shows
    only further out, at the layer's `__torch_function__`, so frames are held back until then.
    """
    held: list[tuple[str, Any]] = []
    func: object = None
    entry, passing_on = None, True
    for module, frame in frames():
        code = frame.f_code
        if code.co_name == "__torch_function__":
            inner = func
            cls, func = mode_and_function(frame)
            if func is None or func != inner:
                yield from held
            held, passing_on = [], False
            # A decorator may have put another function in its place.
            entry = getattr(getattr(cls, "__torch_function__", None), "__code__", None)
        elif code is ms.Call.proceed.__code__:
            passing_on = True
        elif not (passing_on or code is entry or module.startswith(_GO_BETWEENS)):
            held.append((module, frame))
            if len(held) > _HELPERS:
                yield from held
                held, func = [], None
    yield from held


@constant
def caller() -> str:
    """The function that made the call being handled, as "module:name"."""
    return next((f"{module}:{frame.f_code.co_name}" for module, frame in _callers()), ":")


@constant
def inside(package: str, function: str = "") -> bool:
    """Whether code of `package`, or only this function of it, is running, however far out."""
    return any(
        module.startswith(package) and function in ("", frame.f_code.co_name)
        for module, frame in frames()
    )


def users_line() -> str:
    """The innermost line outside torch that led to the call being handled."""
    for module, frame in _callers():
        if module.partition(".")[0] != "torch":
            return f"{frame.f_code.co_filename}:{line_of(frame)}"
    return "?"
