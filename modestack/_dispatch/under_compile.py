"""Passing a call on while Dynamo traces it."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from modestack._torch.dynamo import called_by_graph, constant, is_dynamo_compiling
from modestack._torch.dynamo_overridable import update_overridable
from modestack._torch.dynamo_transformers import count_modes_in_traces


class graphs:
    """Whether any compiled graph has our modes in it. Until then, no call needs to look."""

    exist = False
    made = staticmethod(called_by_graph)


@constant
def prepare() -> bool:
    """Makes Dynamo show modes what eager mode shows them."""
    update_overridable()
    count_modes_in_traces()
    return True


def note_graph() -> None:
    graphs.exist = True
    prepare()


def forward(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Passes on a call that a layer does not handle."""
    prepare()  # every layer comes here, so it is the earliest moment of a trace that we get
    return call(func, args, kwargs)


@constant
def _method_name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return name if isinstance(func, FunctionType) and getattr(Tensor, name, None) is func else ""


@constant
def _leaves_to_tensor(cls: Any, name: str) -> bool:
    """Whether a method does for this class what it does for `Tensor`, as for a DTensor."""
    has_no_handler = getattr(cls, "__torch_function__", None) is Parameter.__torch_function__
    return cls is Tensor or (has_no_handler and getattr(cls, name) is getattr(Tensor, name))


def call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo records `x.unflatten(...)`, but looks into `Tensor.unflatten(x, ...)`, and fails."""
    name = is_dynamo_compiling() and _method_name(func)
    if name and _leaves_to_tensor(type(args[0]), name):
        return getattr(args[0], name)(*args[1:], **kwargs)
    return func(*args, **kwargs)
