"""Has Dynamo show modes the functions that they handle, as eager mode does.

Dynamo shows them operators, Tensor methods and a list of functions. That list lacks some, such as
`torch.randn_like`, whose handlers compiled code would silently skip. So we add to it.
"""

import functools
import sys
import weakref
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from modestack._torch import private_names
from modestack._torch.schemas import aten

with private_names():
    from torch.utils._device import _device_constructors

# Torch 2.11 also hides most factories, which every default device needs to see.
_HIDES_FACTORIES = torch.__version__[:4] in ("2.11", "2.12")

_wanted: set[Any] = set(_device_constructors()) if _HIDES_FACTORIES else set()
_looked_at: weakref.WeakSet[type] = weakref.WeakSet()


@functools.cache
def _listed() -> frozenset[object]:
    groups = torch.overrides.get_overridable_functions().values()
    return frozenset(() if _HIDES_FACTORIES else _device_constructors()).union(*groups)


def _hidden(functions: Iterable[object]) -> list[object]:
    plain = [f for f in functions if isinstance(f, BuiltinFunctionType | FunctionType)]
    return [
        f for f in plain if getattr(torch.Tensor, f.__name__, None) is not f and f not in _listed()
    ]


@functools.cache
def _all_hidden() -> list[object]:
    public = {name: f for name, f in vars(torch).items() if not name.startswith(("_", "sym_"))}
    builtins = [f for f in public.values() if isinstance(f, BuiltinFunctionType)]
    return [f for f in _hidden(builtins) if aten(getattr(f, "__name__", "")) is not None]


def register_overridable(functions: Iterable[object], everything: bool) -> None:
    _wanted.update(_hidden(functions), _all_hidden() if everything else ())
    update_overridable()


def update_overridable(cls: type | None = None, named: Iterable[object] = ()) -> None:
    """Adds what is wanted if Dynamo is loaded. Loads it if `cls` names a hidden function itself."""
    if not _wanted:
        return
    if "torch._dynamo.variables.torch" not in sys.modules:
        if cls is None or cls in _looked_at:
            return
        _looked_at.add(cls)
        if not _hidden(named):
            return
    with private_names():
        from torch._dynamo.variables.torch import get_overridable_functions
    get_overridable_functions().update(_wanted)
    _wanted.clear()
