"""The base class for modes, and the decorator for their handlers."""

import inspect
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self, TypeVar

from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._callsite import Site, caller
from modestack._dispatch.call import Call
from modestack._dispatch.handler_tables import collect, marker
from modestack._dispatch.handlers import handler_for, trace
from modestack._dispatch.under_compile import graphs
from modestack._records import GroupedMode, ModeRecord, StandaloneMode
from modestack._stack.enter_exit import Scope, open_scope
from modestack._stack.state import EMPTY
from modestack._torch.dynamo import is_dynamo_compiling, skip_frame
from modestack._torch.dynamo_overridable import update_overridable
from modestack._torch.function_modes import push, storage

_H = TypeVar("_H", bound=Callable[..., Any])


def handles(*functions: Any) -> Callable[[_H], _H]:
    """Makes a method of a `Mode` the handler of these functions, in all their variants.

    Each may be a torch function, a Tensor method or property, an operator or a custom op.
    """
    return marker(functions, Mode)


class Mode(Scope, TorchFunctionMode):
    """A function mode that says what it handles, so that adjacent ones can share one entry.

    A handler, and every torch call that it makes, sees only the layers below it. `with mode:`
    blocks may be left in any order, and other threads do not see them.

    With `descend = True`, the mode also sees the calls inside those of torch's Python functions
    that it has no handler for. Set it before the mode is turned on.
    """

    descend: bool = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        update_overridable()  # compiled code may turn a mode on without running its `__enter__`
        return super().__new__(cls)

    # The arguments are for a subclass's `__init__`. Without one, `help` should show none.
    __new__.__signature__ = inspect.signature(lambda cls: None)  # type: ignore[attr-defined]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        collect(cls)  # raises if two handlers clash

    def fallback(self, call: Call) -> Any:
        """Override this to take every call that no handler takes."""
        return call.proceed()

    fallback._modestack_default = True  # type: ignore[attr-defined]

    def for_recompute(self) -> TorchFunctionMode | None:
        """The mode to have on in this one's place when a checkpoint is recomputed, or None.

        It is asked as each checkpoint starts. If a handler reads attributes that will have changed
        by the backward pass, override this to return `copy.copy(self)`.
        """
        return self

    for_recompute._modestack_default = True  # type: ignore[attr-defined]

    def cache_key(self) -> Hashable:
        """Override this to say what in the mode matters to `fingerprint`."""
        return NotImplemented  # type: ignore[no-any-return]

    @override
    @skip_frame
    def __enter__(self) -> Self:
        if is_dynamo_compiling():
            push(self)
        else:
            open_scope((record_of(self, self, caller()),))
        return self

    @override
    @skip_frame
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # Reached only when the mode is on the stack by itself, as compiled code puts it there.
        kwargs = {**kwargs} if kwargs else {}
        if is_dynamo_compiling():
            return trace(self, func, args, kwargs)
        found = handler_for(self, func)
        if found is None or (graphs.exist and graphs.made(sys._getframe(1))):
            return func(*args, **kwargs)
        return found[0](Call(func, args, kwargs, found[1], None, _record_for(self)))


def _record_for(mode: Mode) -> ModeRecord | None:
    """The record of the mode's innermost scope. It has none if compiled code has pushed it."""
    state = storage().get("modestack_state") or EMPTY
    for record in reversed(state.records):
        if isinstance(record, ModeRecord) and record.mode is mode:
            return record
    return None


def record_of(mode: TorchFunctionMode, owner: object, site: Site) -> ModeRecord:
    """A group runs handlers itself, so a mode with its own `__torch_function__` cannot join one."""
    if type(mode).__torch_function__ is Mode.__torch_function__:
        return GroupedMode(owner, site, mode)
    return StandaloneMode(owner, site, mode)
