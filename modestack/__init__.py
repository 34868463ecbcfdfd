"""A managed stack of PyTorch function modes, with the default device pinned at the bottom.

Imports point one way:

    modes, distributed, testing    use only the names below, and _torch
    the core (_*.py)               scopes -> _stack -> dispatch (_fused, _call, _placer)
    _torch                         the only place that names torch's private API
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import _workers  # noqa: F401  (hooks the start of DataLoader workers)
from ._cache import cache_by_layout
from ._call import Call
from ._checkpoint import checkpoint
from ._device import device, get_default_device, set_default_device
from ._errors import StackError
from ._fingerprint import fingerprint
from ._inspect import Layer, check, explain, find, stack
from ._install import install, uninstall
from ._mode import Mode, handles
from ._snapshot import Snapshot, snapshot
from ._suspend import suspend, suspend_all
from ._use import enable, use
from ._wrapping import isolated

__all__ = [
    "Call",
    "Layer",
    "Mode",
    "Snapshot",
    "StackError",
    "cache_by_layout",
    "check",
    "checkpoint",
    "device",
    "enable",
    "explain",
    "find",
    "fingerprint",
    "get_default_device",
    "handles",
    "install",
    "isolated",
    "set_default_device",
    "snapshot",
    "stack",
    "suspend",
    "suspend_all",
    "uninstall",
    "use",
]

if TYPE_CHECKING:
    from . import distributed as distributed
    from . import modes as modes
    from . import testing as testing
else:

    def __getattr__(name: str) -> Any:
        if name in ("distributed", "modes", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
