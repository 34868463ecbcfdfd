"""Loads the optional extension, `_gates.cpp`, checks it, and turns it on and off."""

import ctypes
import functools
import importlib
import importlib.util
import os
import platform
import sysconfig
import threading
from collections.abc import Callable, Container, Iterable
from types import EllipsisType, MemberDescriptorType, ModuleType, NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._torch import entry_points, function_modes
from modestack._torch.after_import import after_import
from modestack._torch.disable import modes_disabled, no_torch_function, torch_function_again
from modestack._torch.entry_points import PYTHON_MODULES, TensorBase
from modestack._torch.function_modes import call_under, depth, entries

if TYPE_CHECKING:
    from modestack._torch import _gates

EXTENSION = "modestack._torch._gates"

# `get_state`, `stack_len` and `get_stack_at` of `at::impl::PythonTorchFunctionTLS`.
_SYMBOLS = [
    f"_ZN2at4impl22PythonTorchFunctionTLS{name}"
    for name in ("9get_stateEv", "9stack_lenEv", "12get_stack_atEl")
]

_PLAIN = (Tensor, Parameter, int, float, NoneType, bool, str, EllipsisType, complex)
_PLAIN_OPTIONS = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator)


class Rules(NamedTuple):
    """What the gates know of our entries. They leave a stack with any other entry to torch."""

    unwanted: MemberDescriptorType
    """A slot. An entry of exactly its class passes on the functions in the set that it holds."""
    device_handler: Callable[..., Any]
    """An entry with this `__torch_function__` passes on every function that is not in `watched`."""
    watched: Container[object]
    factories: Container[object]
    """The watched functions for which `factory_keywords` is worth asking."""
    factory_keywords: Callable[[Any, dict[str, Any] | None], dict[str, Any] | None]
    """Given the topmost device and a call's keywords: those to use, or None if it is unsure."""
    to_device: Callable[..., object]
    """Given the device in slot 0 and the arguments of `handle_torch_function`, makes the call."""
    on_error: Callable[..., None]
    """Given an error and the entries, and for a factory the function, `args` and any `kwargs`."""
    plain_types: tuple[type, ...] = (*_PLAIN, *_PLAIN_OPTIONS, torch.ScriptObject)
    """Torch parses these, and lists, tuples and slices of them, without running the user's code."""
    size_type: type = torch.Size


class _Unavailable(Exception):
    pass


_lock = threading.RLock()
_is_on = False


def why_off() -> str | None:
    """Why the gates cannot be turned on, or None if they can."""
    setting = os.environ.get("MODESTACK_NATIVE") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"MODESTACK_NATIVE is {setting!r}: set it to 0 or 1, or leave it unset")
    if setting == "0":
        return "MODESTACK_NATIVE is 0"
    with _lock:
        return _prepare()


def turn_on(rules: Rules) -> None:
    """For use only after `why_off` has returned None."""
    global _is_on
    with _lock:
        _is_on = True
        _gates.turn_on(rules)
        gate = _python_gate()
        # Torch would otherwise take it for a function of `torch.nn.functional`'s that modes see.
        torch.overrides.get_ignored_functions().add(gate)
        _rebind(gate.__self__.func, gate)


def turn_off() -> None:
    global _is_on
    with _lock:
        if _is_on:
            _gates.turn_off()
            _rebind(_python_gate(), _python_gate().__self__.func)
            torch.overrides.get_ignored_functions().discard(_python_gate())
            _is_on = False


def _rebind(old: object, new: object) -> None:
    for module in PYTHON_MODULES:
        if vars(module).get("handle_torch_function") is old:
            vars(module)["handle_torch_function"] = new


@functools.cache
def _python_gate() -> Any:
    # A script may import the gate from `torch.nn.functional`. A builtin is pickled as an attribute
    # of its `__self__`, so this one comes back as torch's function.
    original = functools.partial(torch.overrides.handle_torch_function)
    vars(original)["handle_torch_function"] = original.func
    gate = _gates.wrap_handle_torch_function(original)

    def traced(*args: Any, **kwargs: Any) -> Any:
        """Dynamo cannot look into a builtin, so it traces this in the gate's place."""
        return torch.overrides.handle_torch_function(*args, **kwargs)

    def tell_dynamo(_: ModuleType) -> None:
        torch.compiler.substitute_in_graph(gate, skip_signature_check=True)(traced)

    after_import("torch._dynamo", tell_dynamo)
    return gate


@functools.cache
def _prepare() -> str | None:
    """Loads the extension and tries it. This leaves every slot as it was."""
    try:
        _load()
        with modes_disabled(), torch_function_again():
            _find_stack()
            _add_gates()
            _try_out()
    except _Unavailable as reason:
        return str(reason)
    except Exception as error:  # Whatever this torch or this build does, we can do without.
        return f"its self-check raised {error!r}"
    function_modes.gate_holds_entries = _gates.holds_entries
    return None


def _load() -> None:
    global _gates
    # Importing an extension that needs the GIL would turn the GIL on.
    if platform.python_implementation() != "CPython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise _Unavailable("it needs CPython with the GIL")
    if importlib.util.find_spec(EXTENSION) is None:
        raise _Unavailable(
            "the extension was not built. Install a C++ compiler and Python's headers, then "
            "install modestack again"
        )
    _gates = importlib.import_module(EXTENSION)


def _find_stack() -> None:
    library = ctypes.CDLL(torch._C.__file__)  # A lookup in it also searches what it links to.
    for symbol in _SYMBOLS:
        if not hasattr(library, symbol):
            raise _Unavailable(f"torch {torch.__version__} does not export {symbol}")
    addresses = [ctypes.cast(library[symbol], ctypes.c_void_p).value for symbol in _SYMBOLS]
    stack = [TorchFunctionMode() for _ in range(3)]
    find = functools.partial(call_under, stack, _gates.find_stack, *addresses, stack)
    with no_torch_function():
        found_while_disabled = find()
    if found_while_disabled or not find():
        raise _Unavailable(f"torch {torch.__version__} lays out its mode stack in an unknown way")


def _add_gates() -> None:
    for function in entry_points.functions():
        _gates.add_function(*function)
    for found in entry_points.properties():
        _gates.add_property(*found, Tensor)
    get, set_ = TensorBase.__getitem__, TensorBase.__setitem__
    if Tensor.__getitem__ is get and Tensor.__setitem__ is set_:
        _gates.add_items(TensorBase, (Tensor, Parameter), get, set_)


class _Trial(TorchFunctionMode):
    """The one entry that the gates know while they are tried, so other threads are not affected."""

    __slots__ = ("unwanted",)

    def __init__(self, unwanted: Iterable[object]) -> None:
        self.unwanted = set(unwanted)
        self.seen: list[object] = []

    @override
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def _try_out() -> None:
    """Makes a call of each kind. A mode must see those that it wants, and the results be right."""
    with no_torch_function():
        x = torch.tensor([1, 2], device="cpu")
    depths: list[int] = []

    def calls(mode: _Trial) -> bool:
        results = [(x + x).tolist(), torch.neg(x).tolist(), x[1].item(), x.shape]
        try:
            x.view(3)
        except RuntimeError:
            return results == [[2, 4], [-1, -2], 2, (2,)] and entries() == [mode]
        return False

    def on_error(*_: object) -> None:
        depths.append(depth())

    def unused(*_: object) -> None:
        """The trial has no device."""

    without = _Trial(())
    call_under([without], calls, without)
    wanting, idle = _Trial(()), _Trial(without.seen)
    try:
        _gates.turn_on(Rules(vars(_Trial)["unwanted"], unused, (), (), unused, unused, on_error))
        right = all(call_under([mode], calls, mode) for mode in (wanting, idle))
    finally:
        _gates.turn_off()
    if not right or wanting.seen != without.seen or depths != [0]:
        raise _Unavailable("a trial call gave a wrong result")
