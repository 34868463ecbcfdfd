"""Objects in torch's thread-local state, which autograd copies to its device threads."""

import ctypes
import sys
from typing import Any

import torch

from modestack._torch import private_names

with private_names():
    from torch._C import _get_obj_in_tls, _is_key_in_tls, _stash_obj_in_tls


def get(key: str) -> Any:
    """The object under `key`, or None."""
    return _get_obj_in_tls(key) if _is_key_in_tls(key) else None


def put(key: str, value: object) -> None:
    """Stores `value`. None frees the key, so that the thread's exit need not take the GIL."""
    if value is None and hasattr(torch._C, "_remove_obj_from_tls"):  # not on 2.11
        torch._C._remove_obj_from_tls(key)
        return
    if _STASH_STEALS_A_REFERENCE:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _stash_obj_in_tls(key, value)


def _stash_steals_a_reference() -> bool:
    """torch 2.11 releases a reference that it never took, which frees an object still in use."""
    probe = object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))
    before = sys.getrefcount(probe)
    _stash_obj_in_tls("modestack.probe", probe)
    return sys.getrefcount(probe) == before


_STASH_STEALS_A_REFERENCE = _stash_steals_a_reference()
put("modestack.probe", None)
