"""Regular tensors of a subclass with a `__torch_function__`, such as MONAI's `MetaTensor`.

Torch shows a call to the modes first and to such a class afterwards. The class would then run it
on DTensors without us, and convert the result to itself, which a DTensor cannot be. So the class
is shown the call first, and the call that it makes in turn comes back to `on_mesh`.
"""

import threading
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

import modestack as ms
from modestack._torch.disable import no_torch_function
from modestack._torch.subclasses import has_own_function, is_wrapper, subclass_functions_apply
from modestack._torch.trees import leaves, replaced


class _Showing(threading.local):
    results: list[DTensor] | None = None  # of the calls that the class has made so far


_showing = _Showing()


def waiting(call: ms.Call) -> type[Tensor] | None:
    """The class that torch would show this call to next."""
    if _showing.results is not None or not subclass_functions_apply():
        return None
    return next((type(t) for t in leaves((call.args, call.kwargs)) if _is_convertible(t)), None)


def show(cls: type[Tensor], call: ms.Call) -> Any:
    results = _showing.results = []
    try:
        return cls.__torch_function__(call.func, (cls,), call.args, call.kwargs)
    finally:
        _showing.results = None
        for result in results:
            vars(result).pop("as_subclass", None)


def kept_distributed(result: object) -> Any:
    """`Tensor.__torch_function__` calls `as_subclass` on each result. These stay as they are."""
    if _showing.results is not None:
        for tensor in leaves(result, DTensor):
            vars(tensor)["as_subclass"] = lambda cls, tensor=tensor: tensor
            _showing.results.append(tensor)
    return result


def made_plain(operands: Any) -> Any:
    """The class has had its say, and must not convert a rank's part or a gradient."""
    if not any(map(_is_convertible, leaves(operands))):
        return operands
    with no_torch_function():
        return replaced(operands, lambda t: t.as_subclass(Tensor) if _is_convertible(t) else t)


def _is_convertible(tensor: Tensor) -> bool:
    cls = type(tensor)
    return cls is not DTensor and has_own_function(cls) and not is_wrapper(tensor)
