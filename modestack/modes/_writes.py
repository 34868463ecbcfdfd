"""Which tensors a call writes into."""

import inspect
from typing import Any

import modestack as ms
from modestack._torch.trees import leaves

_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}


def written(call: ms.Call) -> Any:
    """The argument that takes the call's result: a tensor, several, or None if there is none."""
    func, kwargs = call.func, call.kwargs
    name = getattr(func, "__name__", "").partition(".")[0]  # An operator's ends in its overload.
    if (
        name in _IN_PLACE
        or (name.endswith("_") and not name.endswith("__"))
        # Torch's Python functions hand `inplace` on by keyword, however it was given to them.
        or (kwargs.get("inplace") and inspect.isfunction(func))
    ):
        # The functions of `torch.nn.init` hand everything on by keyword.
        target = next(iter(call.args or kwargs.values()), None)
    else:
        target = kwargs.get("out")
    return target if target is not None and leaves(target) else None
