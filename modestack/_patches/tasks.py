"""Gives each asyncio task its own scopes, however the task is made, or warns that it has not."""

import abc
import asyncio
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from typing_extensions import override

from modestack._callsite import warn
from modestack._carry.carrier import Carried, Carrier
from modestack._carry.snapshot import snapshot
from modestack._stack.state import State

_CAN_PAUSE = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_GENERATOR


def _isolated(coro: Any) -> Any:
    # Anything but a coroutine is left for asyncio to refuse.
    if isinstance(coro, Coroutine) and not isinstance(coro, Carried):
        return Carried.owning(Carrier(detached=True), coro)
    return coro


def makes_tasks(cls: Any) -> bool:
    """Whether `cls` is the base of a family of event loops, as asyncio's and uvloop's are."""
    return (
        asyncio.AbstractEventLoop in cls.__bases__
        and cls.create_task is not asyncio.AbstractEventLoop.create_task
    )


def create_task(original: Any) -> Any:
    @functools.wraps(original)
    def replacement(self: Any, coro: Any, **kwargs: Any) -> Any:
        return original(self, _isolated(coro), **kwargs)

    return replacement


def task_class(original: Any) -> type:
    """aiohttp calls `asyncio.Task` itself. That class is written in C, so it cannot be changed."""

    class Task(original, metaclass=abc.ABCMeta):  # type: ignore[misc]
        def __init__(self, coro: Any, **kwargs: Any) -> None:
            super().__init__(_isolated(coro), **kwargs)

        @classmethod
        @override
        def __subclasshook__(cls, other: type) -> Any:
            return (cls is Task and issubclass(other, original)) or NotImplemented

    Task.__module__, Task.__qualname__ = "asyncio", "Task"
    return Task


def run_in_executor(original: Any) -> Any:
    @functools.wraps(original)
    def replacement(self: Any, executor: Any, func: Callable[..., Any], *args: Any) -> Any:
        # `asyncio.to_thread` hands over `context.run`: where the context goes, the stack goes.
        target = func.func if isinstance(func, functools.partial) else func
        if isinstance(getattr(target, "__self__", None), contextvars.Context):
            func = snapshot().wrap(func)
        return original(self, executor, func, *args)

    return replacement


def warn_if_shared(state: State) -> None:
    """Warns if a task that has no scopes of its own opens one that it may hold across `await`."""
    loop = asyncio._get_running_loop()
    if loop is None or asyncio.current_task(loop) is None:
        return
    if any(type(record.owner) is Carrier for record in state.records):
        return
    frame = sys._getframe(1)
    while frame.f_back is not None and (
        frame.f_code.co_name == "__enter__"
        or frame.f_globals.get("__name__", "").startswith(("modestack.", "contextlib"))
    ):
        frame = frame.f_back
    if frame.f_code.co_flags & _CAN_PAUSE:
        warn(
            "This asyncio task was made before modestack.install(), or in a way that it cannot "
            "reach, so other tasks may see a scope that this one holds across `await`. Decorate "
            "the task's coroutine function with @modestack.isolated.",
            RuntimeWarning,
        )
