"""Building a model without its parameters' memory."""

from collections.abc import Hashable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

import modestack as ms
from modestack._torch.dynamo import constant
from modestack._torch.reading import is_plain
from modestack._torch.running import inside
from modestack._torch.trees import leaves, replaced
from modestack.modes._results import mapped, written

_hooks: list[RemovableHandle] = []


class MetaInit(ms.Mode):
    """Parameters go to the meta device as modules register them. All other tensors stay real.

    Tied parameters stay tied, the original of a parameter is never changed, those that
    `load_state_dict` assigns stay real, and other threads are not affected. `materialize` gives
    such a model its memory and values.
    """

    def __init__(self) -> None:
        _add_hook()  # compiled code may skip `__enter__`

    @override
    def __enter__(self) -> Self:
        _add_hook()  # unpickling and some subclasses skip `__init__`
        return super().__enter__()

    @override
    def __repr__(self) -> str:
        return "MetaInit()"

    @override
    def cache_key(self) -> Hashable:
        return ()

    @ms.handles(Tensor.data.__set__)  # type: ignore[attr-defined]
    def set_data(self, call: ms.Call) -> Any:
        """`weight.data = ...` is a way to initialise, but torch refuses real data for meta."""
        target, value = call.args
        if isinstance(target, nn.Parameter) and target.is_meta and isinstance(value, Tensor):
            return call.proceed(value=value.to("meta"))
        return call.proceed()

    @override
    def fallback(self, call: ms.Call) -> Any:
        """A parametrization computes with its weight as it is registered, which meta may refuse."""
        try:
            return call.proceed()
        except RuntimeError:
            if not inside("torch.nn.utils.") or not _can_run_on_zeros(call):
                raise
        return _run_on_zeros(call)


def _can_run_on_zeros(call: ms.Call) -> bool:
    """A call that may write into a real tensor cannot, or the zeros would pass for its values."""
    on_meta = [tensor.is_meta for tensor in leaves((call.args, call.kwargs))]
    return any(on_meta) and all(tensor.is_meta for tensor in leaves(written(call)))


def _run_on_zeros(call: ms.Call) -> Any:
    """Runs a call that reads values, has no meta kernel, or mixes a weight with a real buffer."""

    def on_cpu(tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.cpu()

    result = call.func(*replaced(call.args, on_cpu), **replaced(call.kwargs, on_cpu))
    return mapped(result, lambda tensor: tensor.to("meta"))


@constant
def _add_hook() -> bool:
    """No mode sees `nn.Parameter(...)`. The hook does nothing wherever `MetaInit` is off."""
    if not _hooks:
        _hooks.append(register_module_parameter_registration_hook(_on_registration))
    return True


# For each outermost MetaInit, the meta twin of each real parameter and storage that it has met.
# None marks a parameter that was loaded, which must stay real when it is tied afterwards.
_twins: Any = WeakIdKeyDictionary()


def _on_registration(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    if ms.find(MetaInit) is None or parameter.is_meta:
        return None
    outermost = next(layer.mode for layer in ms.stack() if isinstance(layer.mode, MetaInit))
    twins = _twins.setdefault(outermost, WeakIdKeyDictionary())
    if inside("torch.nn.modules.module", "load_state_dict"):
        twins[parameter] = None
    twin: Tensor | None = twins.get(parameter)
    if twin is None and parameter in twins:
        return None
    with ms.suspend_all():
        if twin is None or not twin.is_meta:
            twin = twins[parameter] = parameter_like(parameter, _on_meta(parameter.data, twins))
    return twin


def _on_meta(data: Tensor, twins: Any) -> Tensor:
    """Two parameters that were made from one tensor share their memory on meta too."""
    moved = data.to("meta")
    if not is_plain(data) or not fills_its_storage(data):
        return moved
    first: Tensor = twins.setdefault(data.untyped_storage(), moved)
    if first is moved or first.dtype != data.dtype:
        return moved
    return first.as_strided(data.shape, data.stride()).data


def fills_its_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()


def parameter_like(parameter: Tensor, data: Tensor) -> Tensor:
    """A parameter with the class and attributes of `parameter`, that holds `data`."""
    # A tensor subclass, such as DTensor, is a parameter by a flag and not by its class.
    cls = type(parameter) if issubclass(type(parameter), nn.Parameter) else nn.Parameter
    twin: Tensor = nn.Parameter.__new__(cls, data, parameter.requires_grad)
    vars(twin).update({**vars(parameter), **vars(twin)})
    return twin
