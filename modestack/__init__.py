"""Keeps PyTorch's default device and function modes correct, and makes idle ones free."""

# Imports point one way:
#   modes, distributed, testing    reach the core only through the names below
#   the core                       _attach -> _patches -> _scopes -> _carry -> _stack -> _dispatch
#   _torch                         the only place that names torch's private API

import importlib
from typing import TYPE_CHECKING, Any

from modestack import _pickles
from modestack._attach.attachment import Attachment, attach
from modestack._carry.checkpoint import checkpoint
from modestack._carry.decorators import isolated
from modestack._carry.snapshot import Snapshot, snapshot
from modestack._dispatch.call import Call
from modestack._errors import StackError
from modestack._fingerprint.cache import Cached, CacheInfo, cache_by_layout
from modestack._fingerprint.summary import Fingerprint, fingerprint
from modestack._patches import dataloader_workers as _hooks_workers  # noqa: F401
from modestack._patches.install import install, uninstall
from modestack._scopes.device import device, get_default_device, set_default_device
from modestack._scopes.introspection import Layer, check, explain, find, stack
from modestack._scopes.mode import Mode, handles
from modestack._scopes.suspend import suspend, suspend_all
from modestack._scopes.use import Handle, disable, enable, use

__version__ = "0.2.0"

__all__ = [
    "Attachment",
    "CacheInfo",
    "Cached",
    "Call",
    "Fingerprint",
    "Handle",
    "Layer",
    "Mode",
    "Snapshot",
    "StackError",
    "attach",
    "cache_by_layout",
    "check",
    "checkpoint",
    "device",
    "disable",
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

_pickles.publish(__name__)
_pickles.alias_moved_modules()

if TYPE_CHECKING:
    from modestack import distributed as distributed
    from modestack import modes as modes
    from modestack import testing as testing
else:

    def __getattr__(name: str) -> Any:
        if name in ("distributed", "modes", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
