"""Building a model without its parameters' memory."""

from collections.abc import Hashable
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

import modestack as ms
from modestack._torch.dynamo import constant
from modestack.modes._call_info import inside

_hooks: list[RemovableHandle] = []


class MetaInit(ms.Mode):
    """Parameters go to the meta device as modules register them. All other tensors stay real.

    Tied parameters stay tied, the original of a parameter is never changed, those that
    `load_state_dict` assigns stay real, and other threads are not affected.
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


@constant
def _add_hook() -> bool:
    """No mode sees `nn.Parameter(...)`. The hook does nothing wherever `MetaInit` is off."""
    if not _hooks:
        _hooks.append(register_module_parameter_registration_hook(_on_registration))
    return True


# For each outermost MetaInit, the meta twin of each real parameter that it has met. None
# marks one that was loaded, which must stay real when it is tied afterwards.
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
            twin = twins[parameter] = _on_meta(parameter)
    return twin


def _on_meta(parameter: nn.Parameter) -> Tensor:
    # A tensor subclass, such as DTensor, is a parameter by a flag and not by its class.
    cls = type(parameter) if issubclass(type(parameter), nn.Parameter) else nn.Parameter
    twin: Tensor = nn.Parameter.__new__(cls, parameter.data.to("meta"), parameter.requires_grad)
    vars(twin).update({**vars(parameter), **vars(twin)})
    return twin
