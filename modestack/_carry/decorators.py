"""Wraps any kind of function so that it runs in a scope, and keeps its own scopes to itself."""

import dis
import functools
import inspect
import sys
import traceback
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar, cast

from modestack._carry.carrier import Carried, Carrier
from modestack._torch.dynamo import is_dynamo_compiling, skip_own_frame

_F = TypeVar("_F", bound=Callable[..., Any])
_Scope = AbstractContextManager[Any]
_CALLING = ("PRECALL", "CALL", "EXTENDED_ARG")


class Decorator:
    """Lets a scope decorate. `Mode` does without it, since a mode must not become callable."""

    def __call__(self, function: _F) -> _F:
        return scoped(function, cast(_Scope, self))


def scoped(function: _F, scope: _Scope | None) -> _F:
    """`function`, with `scope` open while it runs. It stays the same kind of function."""
    if not callable(function):
        raise TypeError(
            f"{function!r} is not callable: wrap the function, not what calling it returns"
        )
    if isinstance(function, staticmethod):
        return cast(_F, staticmethod(scoped(function.__func__, scope)))
    if isinstance(function, type) and _is_being_defined(function):
        _scope_construction(function, scope)
        return cast(_F, function)
    if inspect.isasyncgenfunction(function):
        wrapper = _async_generator(function, scope or nullcontext())
    elif inspect.iscoroutinefunction(function):
        wrapper = _coroutine(function, scope or nullcontext())
    elif inspect.isgeneratorfunction(function):
        wrapper = _generator(function, scope or nullcontext())
    else:
        wrapper = _function(function, scope)
    # A module's __dict__ holds its parameters and hooks, which are not the wrapper's.
    updated = functools.WRAPPER_UPDATES if inspect.isfunction(function) else ()
    return cast(_F, functools.update_wrapper(wrapper, function, updated=updated))


def _is_being_defined(cls: type) -> bool:
    """Whether we are a decorator of the `class` statement that makes `cls`.

    `ms.device("meta")(nn.Linear)` must not change `nn.Linear`. It gives a function that makes one.
    """
    name = cls.__name__
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if any(getattr(body, "co_name", None) == name for body in frame.f_code.co_consts):
            # All that is left of such a statement is to call other decorators and store the name.
            rest = (i for i in dis.get_instructions(frame.f_code) if i.offset > frame.f_lasti)
            step = next((i for i in rest if i.opname not in _CALLING), None)
            if step is not None and step.opname.startswith("STORE_"):
                # Since Python 3.13 one instruction may store one name and load another.
                stored: str = step.argval[0] if isinstance(step.argval, tuple) else step.argval
                return stored == name
    return False


def _scope_construction(cls: Any, scope: _Scope | None) -> None:
    """Changes `cls` itself. In a subclass, `super(Name, self).__init__()` would never end."""

    @functools.wraps(cls.__init__)
    def inherited(self: object, *args: Any, **kwargs: Any) -> None:
        # `dataclass` writes no `__init__` for a class that has one, as `cls` now does.
        if getattr(vars(cls).get("__dataclass_params__"), "init", False):
            raise TypeError(
                f"@dataclass came too late to give {cls.__name__} its __init__: write it below "
                "modestack's decorator, directly above the class"
            )
        super(cls, self).__init__(*args, **kwargs)

    has_new = cls.__new__ is not object.__new__
    if not has_new or cls.__init__ is not object.__init__:
        cls.__init__ = scoped(vars(cls).get("__init__", inherited), scope)
    if has_new:
        cls.__new__ = staticmethod(scoped(cls.__new__, scope))


def _function(function: Callable[..., Any], scope: _Scope | None) -> Any:
    @skip_own_frame
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return _traced(function, scope, args, kwargs)
        if scope is None:
            result = Carrier().run(function, *args, **kwargs)
        else:
            result = None  # if the scope swallows an exception
            with scope:
                result = function(*args, **kwargs)
        # A lambda, a module or a decorator may stand in front of work that has yet to run.
        later = _UNFINISHED.get(type(result))
        return result if later is None else later(lambda: result, scope or nullcontext())()

    return wrapper


def _traced(function: Callable[..., Any], scope: _Scope | None, args: Any, kwargs: Any) -> Any:
    if scope is None:
        return function(*args, **kwargs)
    scope.__enter__()  # Dynamo refuses `with` on most objects made outside the traced code
    try:
        return function(*args, **kwargs)
    finally:
        scope.__exit__(None, None, None)


def _generator(function: Callable[..., Any], scope: _Scope) -> Any:
    def steps(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with scope:
            return (yield from function(*args, **kwargs))

    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from cast(Any, Carried.owning(Carrier(), steps(*args, **kwargs))))

    return wrapper


def _coroutine(function: Callable[..., Any], scope: _Scope) -> Any:
    async def steps(*args: Any, **kwargs: Any) -> Any:
        with scope:
            return await function(*args, **kwargs)

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await Carried.owning(Carrier(detached=True), steps(*args, **kwargs))

    return wrapper


def _async_generator(function: Callable[..., Any], scope: _Scope) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        carrier = Carrier()
        generator = function(*args, **kwargs)
        step = _first_step(generator)
        carrier.run(scope.__enter__)
        try:
            while True:
                try:
                    item = await Carried(carrier, step)
                except StopAsyncIteration:
                    break
                try:
                    sent = yield item
                except GeneratorExit:
                    await Carried(carrier, generator.aclose())
                    raise
                except BaseException as error:
                    step = generator.athrow(error)
                else:
                    step = generator.asend(sent)
        except BaseException as error:
            if not carrier.run(scope.__exit__, type(error), error, error.__traceback__):
                raise
        else:
            carrier.run(scope.__exit__, None, None, None)

    return wrapper


_UNFINISHED = {
    GeneratorType: _generator,
    CoroutineType: _coroutine,
    AsyncGeneratorType: _async_generator,
}


def _first_step(generator: AsyncGenerator[Any, Any]) -> Any:
    """Starts `generator` unknown to the event loop, which would close it outside its carrier."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def isolated(function: _F) -> _F:
    """Scopes that `function` opens stay inside it, across `yield` and `await`, however it ends.

    A generator still sees its caller's scopes, beneath its own. A coroutine keeps those that were
    open when it started. The default and enabled modes belong to the thread, and are shared.
    """
    return scoped(function, None)
