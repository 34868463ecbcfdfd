"""The base class for modes, and the decorator for their handlers."""

import sys
from collections.abc import Callable, Hashable, Iterable
from types import TracebackType
from typing import Any, ClassVar, Self, TypeVar

from torch.overrides import TorchFunctionMode

from modestack._dispatch.call import Call
from modestack._dispatch.handlers import Table, collect, handler_for, has_fallback, trace
from modestack._dispatch.under_compile import graphs
from modestack._functions.variants import normalised, seen_as
from modestack._stack.enter_exit import close_scope, open_scope
from modestack._torch.dynamo import is_dynamo_compiling, skip_frame
from modestack._torch.dynamo_overridable import register_overridable, update_overridable
from modestack._torch.function_modes import pop, push

_H = TypeVar("_H", bound=Callable[..., Any])


def handles(*functions: Any) -> Callable[[_H], _H]:
    """Makes a method of a `Mode` the handler of these functions, in all their spellings.

    Each may be a torch function, a Tensor method or property, an operator or a custom op.
    """
    if not functions:
        raise TypeError("@handles needs the functions to handle, as in @handles(torch.add)")
    for func in functions:
        seen_as(func)

    def mark(method: _H) -> _H:
        handled = (*map(normalised, functions), *getattr(method, "_modestack_handles", ()))
        method._modestack_handles = handled  # type: ignore[attr-defined]
        return method

    return mark


class Mode(TorchFunctionMode):
    """A function mode that says what it handles, so that adjacent ones can share one hop.

    A handler, and every torch call that it makes, sees only the layers below it. `with mode:`
    blocks may be left in any order, and other threads do not see them.
    """

    descend: bool = False
    """Whether the mode also sees the calls inside torch's Python functions that it has no handler
    for. Set it before the mode is turned on."""

    _modestack_handlers: ClassVar[Table] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._modestack_handlers = collect(cls)
        register_overridable(cls._modestack_handlers, everything=has_fallback(cls))

    def fallback(self, call: Call) -> Any:
        """Override this to take every call that no handler takes."""
        return call.proceed()

    fallback._modestack_default = True  # type: ignore[attr-defined]

    def cache_key(self) -> Hashable:
        """Override this to say what in the mode matters to `fingerprint`."""
        return NotImplemented  # type: ignore[no-any-return]

    @skip_frame
    def __enter__(self) -> Self:
        if is_dynamo_compiling():
            push(self)
        else:
            update_overridable(type(self), (func for _, func in self._modestack_handlers.values()))
            fusable = type(self).__torch_function__ is Mode.__torch_function__
            open_scope("fused" if fusable else "foreign", self, self)
        return self

    @skip_frame
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if is_dynamo_compiling():
            pop()
        else:
            close_scope(self, error)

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
        return found[0](Call(func, args, kwargs, found[1], None))
