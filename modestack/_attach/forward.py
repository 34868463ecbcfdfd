"""The `forward` that a chosen module has while a mode is attached to it.

Hooks would not do. Torch skips even an `always_call` hook on Ctrl-C, `module.forward(x)` runs none,
and compiled code does not notice when one is added. A closure would not do either, since it can be
neither pickled nor copied with its module. So this is an object among the module's attributes.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from types import FrameType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.nn.functional as F
from torch import is_grad_enabled
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._attach.escapes import warn_of_escapes
from modestack._attach.module_scope import ModuleScope
from modestack._dispatch.call import Call
from modestack._running import Names
from modestack._scopes.mode import Mode, handles
from modestack._scopes.suspend import is_on_or_suspended
from modestack._scopes.use import only_pushes
from modestack._torch.autograd import next_node_number
from modestack._torch.dynamo import is_dynamo_compiling, skip_frame, skip_own_frame
from modestack._torch.dynamo_higher_order import allow_pushes, forget_pushes
from modestack._torch.function_modes import pop, push
from modestack._torch.modules import called_module

if TYPE_CHECKING:
    from modestack._attach.attachment import Attachment


class Place(NamedTuple):
    """Where a module is in the model that was given to `attach`, in the terms of `Names`."""

    name: str
    elsewhere: dict[str, str]
    is_chosen: bool
    """If not, it is one of torch's transformer modules with a chosen module in it."""


class _NoFastPath(Mode):
    """A transformer's fast path would run none of its modules, so this turns that path off."""

    @handles(F.linear)
    def linear(self, call: Call) -> Any:
        """After `install()`, it takes a handler for something that the fast path would skip."""
        return call.proceed()


_NO_FAST_PATH = _NoFastPath()
_Entry = tuple["Attachment", Place]


class Forward:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.entries: tuple[_Entry, ...] = ()
        self.runs = 0
        self.replaces_attribute = "forward" in vars(module)
        # FSDP2 and others change a module's class, so an ordinary method is looked up at each call.
        is_method = isinstance(inspect.getattr_static(type(module), "forward"), FunctionType)
        self.inner = None if is_method and not self.replaces_attribute else module.forward

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for attachment, place in self.entries:
            attachment._places[self.module] = place

    @override
    def __repr__(self) -> str:
        modes = ", ".join(repr(attachment) for attachment, _ in self.entries)
        return f"<{type(self.module).__name__}.forward under {modes}>"

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`generate`, `Trainer` and `torch.export` read the signature of a model's `forward`."""
        return self.inner or MethodType(type(self.module).forward, self.module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__annotations__", "__globals__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(f"'Forward' object has no attribute {name!r}")

    @skip_own_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._trace(self.entries, args, kwargs)
        return self._run(self._called_for(sys._getframe(1)), self.entries, args, kwargs)

    @skip_frame
    def _called_for(self, caller: FrameType) -> Module:
        """`nn.DataParallel` and `copy.copy` make modules that have this very object."""
        module = called_module(caller)
        return module if module is not None and vars(module).get("forward") is self else self.module

    @skip_own_frame
    def _run(self, module: Module, entries: Sequence[_Entry], args: Any, kwargs: Any) -> Any:
        for index, (attachment, place) in enumerate(entries):
            if (scope := _scope_for(attachment, place, module)) is not None:
                first_node, result = next_node_number(), None  # The mode may swallow an exception.
                try:
                    with scope:
                        result = self._run(module, entries[index + 1 :], args, kwargs)
                except BaseException as error:
                    scope.close_if_open(error)  # An interrupt can stop an exit before it begins.
                    raise
                if place.is_chosen and self._is_time_to_look():
                    warn_of_escapes(
                        attachment._mode, module, attachment._places, result, first_node
                    )
                return result
        if self.inner is None:
            return type(module).forward(module, *args, **kwargs)
        return self.inner(*args, **kwargs)

    @skip_frame
    def _is_time_to_look(self) -> bool:
        """A walk through the autograd graph is slow, so it is made in runs 1, 2, 4, 8 and so on."""
        if not is_grad_enabled():
            return False
        self.runs += 1
        return self.runs.bit_count() == 1

    def _trace(self, entries: Sequence[_Entry], args: Any, kwargs: Any) -> Any:
        if not entries:
            return self._run(self.module, (), args, kwargs)
        if (mode := _mode_for(*entries[0], self.module)) is None:
            return self._trace(entries[1:], args, kwargs)
        were_first = allow_pushes()
        # A `with` statement would not do: Dynamo never runs a mode's own `__enter__` for one.
        if only_pushes(mode):
            push(mode)
        else:
            type(mode).__enter__(mode)
        try:  # Dynamo cannot resume in this block, so after a graph break we run eagerly.
            return self._trace(entries[1:], args, kwargs)
        finally:
            if only_pushes(mode):
                pop()
            else:
                type(mode).__exit__(mode, None, None, None)
            forget_pushes(were_first)


def _mode_for(attachment: "Attachment", place: Place, module: Module) -> TorchFunctionMode | None:
    if place.is_chosen:
        return attachment._mode_to_turn_on()
    is_needed = not module.training and attachment._mode_to_turn_on() is not None
    return _NO_FAST_PATH if is_needed and not is_on_or_suspended(_NO_FAST_PATH) else None


@skip_frame
def _scope_for(attachment: "Attachment", place: Place, module: Module) -> ModuleScope | None:
    if (mode := _mode_for(attachment, place, module)) is None:
        return None
    names = Names(module, place.name, place.elsewhere)
    spare_groups = attachment._spare_groups if mode is attachment._mode else []
    return ModuleScope(mode, attachment._site, names, spare_groups)


def add(module: Module, attachment: "Attachment", place: Place) -> None:
    # `setattr` would not do: what `torch.compile` returns passes it on to the module inside.
    forward = vars(module).get("forward")
    if not isinstance(forward, Forward) or forward.module is not module:
        forward = vars(module)["forward"] = Forward(module)
    forward.entries += ((attachment, place),)


def remove(module: Module, attachment: "Attachment") -> None:
    """If other code has wrapped our `forward` since, it stays, and just passes calls on."""
    forward = vars(module).get("forward")
    if isinstance(forward, Forward):
        forward.entries = tuple(entry for entry in forward.entries if entry[0] is not attachment)
        if not forward.entries and forward.replaces_attribute:
            vars(module)["forward"] = forward.inner
        elif not forward.entries:
            del vars(module)["forward"]
