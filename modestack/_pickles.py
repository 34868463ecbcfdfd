"""Keeps pickles loading when our files move. A pickle names a class or function by its module."""

import pkgutil
import sys
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

# Each module that pickles of format 1 name, and where its contents are now. New pickles name the
# public module instead, so only a private class that moves needs a new row.
_MOVED = {
    "_cache": "_fingerprint.cache",
    "_call": "_dispatch.call",
    "_checkpoint": "_carry.checkpoint",
    "_device": "_scopes.device",
    "_fingerprint": "_fingerprint.summary",
    "_inspect": "_scopes.introspection",
    "_install": "_patches.install",
    "_keys": "_fingerprint.keys",
    "_mode": "_scopes.mode",
    "_placer": "_dispatch.device_mode",
    "_records": "_pickles",
    "_snapshot": "_carry.snapshot",
    "_stack": "_stack.state",
    "_suspend": "_scopes.suspend",
    "_use": "_scopes.use",
    "_wrapping": "_carry.decorators",
    "distributed._auto_wait": "distributed._async.auto_wait",
    "distributed._comm_tensor": "distributed._async.comm_tensor",
}

# The private classes in those modules that have another name now, or are gone.
_RENAMED = {
    "Pin": "_stack.state:PinnedDevice",
    "Placer": "_dispatch.device_mode:DeviceMode",
    **dict.fromkeys(["Record", "_Adopted", "_Loan"], "_pickles:Retired"),
}


class Retired(SimpleNamespace):
    """The fields of an object whose class is gone. What holds it converts it, in `__setstate__`."""

    def __setstate__(self, state: dict[str, Any] | tuple[None, dict[str, Any]]) -> None:
        vars(self).update(state[1] if isinstance(state, tuple) else state)  # A tuple is for slots.


def _find(module: str, name: str) -> object:
    # Tools ask every loaded module for `__file__` and the like, which must import nothing.
    if name.startswith("__"):
        raise AttributeError(name)
    return pkgutil.resolve_name("modestack." + _RENAMED.get(name, f"{module}:{name}"))


def alias_moved_modules() -> None:
    """Puts each old name in `sys.modules`, which is where pickle looks first."""
    for old, new in _MOVED.items():
        alias = sys.modules.setdefault(f"modestack.{old}", ModuleType(f"modestack.{old}"))
        vars(alias)["__getattr__"] = partial(_find, new)


def publish(module: str) -> None:
    """Makes the public names of `module` say that they live there, in pickles and tracebacks."""
    names = vars(sys.modules[module])
    for name in names["__all__"]:
        names[name].__module__ = module
