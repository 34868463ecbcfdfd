"""Carrying: a piece of work keeps its own scopes, which are on the stack only while it runs.

One mechanism serves functions, generators, coroutines, async generators and tasks.
"""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

from ._records import NOTHING, Record, Stray
from ._stack import State, read, write
from ._torch.dynamo import eager, eager_frame, tracing
from ._torch.stack import entries

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")


class Carrier:
    """Holds the scopes of one piece of work between its steps.

    A generator's scopes go on top of those of whoever resumes it. A coroutine is resumed by an
    event loop, under whatever other tasks have left on the thread. So it is `detached`: it starts
    with the scopes that are open now, and afterwards shares only the default and enabled modes.
    """

    __slots__ = ("away", "detached", "held", "own")

    @eager
    def __init__(self, detached: bool = False) -> None:
        self.detached = detached
        self._keep([], NOTHING)
        if detached:
            state = read()
            self._keep([r for r in state.records if not r.lasts and r not in state.away], NOTHING)

    def _keep(self, own: list[Record], away: frozenset[Record]) -> None:
        self.own = own
        self.away = away.intersection(own)
        self.held = [record.value for record in own if isinstance(record, Stray)]

    @eager_frame
    def run(self, step: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        strays = entries(), read().held  # keeps the caller's alive while they are off the stack
        outer = self._swap_in()
        try:
            return step(*args, **kwargs)
        finally:
            self._swap_out(outer)
            del strays

    @eager
    def _swap_in(self) -> State:
        outer = read()
        shared = [r for r in outer.records if r.lasts or not self.detached]
        records = (*shared, *self.own)
        if records != outer.records:
            write(outer, records, outer.away | self.away)
        return outer

    @eager
    def _swap_out(self, outer: State) -> None:
        state = read()
        if state is outer and not self.own and all(record.lasts for record in state.records):
            return
        if self.detached:
            own = [record for record in state.records if not record.lasts]
            rest = [r for r in state.records if r.lasts] + [r for r in outer.records if not r.lasts]
        else:
            own = [r for r in state.records if not r.lasts and r not in outer.records]
            rest = state.without(own)
        self._keep(own, state.away)
        write(state, rest, outer.away | state.away.difference(own))


class Carried(Coroutine[Any, Any, Any]):
    """A generator or awaitable whose every step runs in a carrier."""

    __slots__ = ("_carrier", "_steps")

    def __init__(self, carrier: Carrier, steps: Any) -> None:
        self._carrier = carrier
        self._steps = steps

    @eager_frame
    def send(self, value: Any = None) -> Any:
        return self._carrier.run(self._steps.send, value)

    @eager_frame
    def throw(self, *exception: Any) -> Any:
        return self._carrier.run(self._steps.throw, *exception)

    @eager_frame
    def close(self) -> None:
        self._carrier.run(self._steps.close)

    def __await__(self) -> Any:
        return self

    __iter__ = __await__
    __next__ = send

    def __getattr__(self, name: str) -> Any:
        # asyncio reads a task's name and frames off its coroutine.
        return getattr(self._steps, name)


def scoped(function: _F, scope: AbstractContextManager[Any]) -> _F:
    """`function`, with `scope` open while it runs. It stays the same kind of function."""
    if not callable(function):
        raise TypeError(
            f"{function!r} is not callable: wrap the function, not what calling it returns"
        )
    if isinstance(function, staticmethod):
        return cast(_F, staticmethod(scoped(function.__func__, scope)))
    # An instance with `async def __call__` is a coroutine function to its callers.
    target = function if inspect.isroutine(function) else type(function).__call__
    if isinstance(function, functools.partial):
        target = function
    if inspect.isasyncgenfunction(target):
        wrapper = _async_generator(function, scope)
    elif inspect.iscoroutinefunction(target):
        wrapper = _coroutine(function, scope)
    elif inspect.isgeneratorfunction(target):
        wrapper = _generator(function, scope)
    else:
        wrapper = _function(function, scope)
    # A module's __dict__ holds its parameters and hooks, which are not the wrapper's.
    updated = functools.WRAPPER_UPDATES if inspect.isfunction(function) else ()
    return cast(_F, functools.update_wrapper(wrapper, function, updated=updated))


def _function(function: Callable[..., Any], scope: AbstractContextManager[Any]) -> Any:
    @eager_frame
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not tracing():
            with scope:
                return function(*args, **kwargs)
        scope.__enter__()  # Dynamo refuses `with` on most objects made outside the traced code
        try:
            return function(*args, **kwargs)
        finally:
            scope.__exit__(None, None, None)

    return wrapper


def _generator(function: Callable[..., Any], scope: AbstractContextManager[Any]) -> Any:
    def steps(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with scope:
            return (yield from function(*args, **kwargs))

    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from cast(Any, Carried(Carrier(), steps(*args, **kwargs))))

    return wrapper


def _coroutine(function: Callable[..., Any], scope: AbstractContextManager[Any]) -> Any:
    async def steps(*args: Any, **kwargs: Any) -> Any:
        with scope:
            return await function(*args, **kwargs)

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await Carried(Carrier(detached=True), steps(*args, **kwargs))

    return wrapper


def _async_generator(function: Callable[..., Any], scope: AbstractContextManager[Any]) -> Any:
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
    wrapper = scoped(function, nullcontext())
    if wrapper.__code__.co_flags & _SUSPENDS:
        return wrapper

    @functools.wraps(wrapper)
    @eager_frame
    def contained(*args: Any, **kwargs: Any) -> Any:
        if tracing():
            return function(*args, **kwargs)
        return Carrier().run(function, *args, **kwargs)

    return cast(_F, contained)


_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
