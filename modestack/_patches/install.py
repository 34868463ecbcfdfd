"""Routes torch's own spellings, asyncio and threads through modestack.

`_table` lists every attribute that is rebound. Each replacement is built from the original.
"""

import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NamedTuple

import torch

from modestack._carry.carrier import Carried, Carrier
from modestack._carry.checkpoint import Recompute
from modestack._carry.snapshot import snapshot
from modestack._dispatch.device_mode import DeviceMode
from modestack._patches.default_device import getter, setter
from modestack._patches.transformer_fastpath import with_fast_path
from modestack._scopes.device import set_default_device
from modestack._stack.state import read, write
from modestack._torch.dynamo import called_by_graph, skip_frame
from modestack._torch.dynamo_transformers import MODULES
from modestack._torch.function_modes import DeviceContext
from modestack._torch.patch_points import CheckpointFrame, rewrap_recomputed


class _Patch(NamedTuple):
    owner: Any
    name: str
    replace: Callable[[Any], Any]


def _table(tasks: bool, threads: bool) -> Iterator[_Patch]:
    # The functions' code, not the names in `torch`, so that names imported earlier follow.
    yield _Patch(torch.set_default_device, "__code__", lambda _: setter.__code__)
    yield _Patch(torch.get_default_device, "__code__", lambda _: getter.__code__)
    yield _Patch(DeviceContext, "__torch_function__", lambda _: DeviceMode.__torch_function__)
    yield _Patch(torch.utils.checkpoint.CheckpointFunction, "forward", _reentrant_forward)
    yield _Patch(CheckpointFrame, "__init__", _checkpoint_frame)
    for module in MODULES:
        yield _Patch(module, "forward", with_fast_path)
    if tasks:
        from asyncio import BaseEventLoop  # not at the top: it is slow to import

        yield _Patch(BaseEventLoop, "create_task", _create_task)
        yield _Patch(BaseEventLoop, "run_in_executor", _run_in_executor)
    if threads:
        yield _Patch(threading.Thread, "start", _start_thread)


def _reentrant_forward(original: Any) -> Any:
    forward = original.__func__

    @functools.wraps(forward)
    def replacement(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        return forward(ctx, Recompute().carry(function, after_forward=True), *args)

    return staticmethod(replacement)


def _checkpoint_frame(original: Any) -> Any:
    @functools.wraps(original)
    def replacement(self: Any, recompute: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if not called_by_graph(sys._getframe(1)):  # a graph has the modes' work in it already
            stack = Recompute()
            carry = functools.partial(stack.carry, after_forward=False)
            rewrap_recomputed(recompute, carry, stack.watch)
        original(self, recompute, *args, **kwargs)

    return replacement


def _create_task(original: Any) -> Any:
    @functools.wraps(original)
    def replacement(self: Any, coro: Any, **kwargs: Any) -> Any:
        if isinstance(coro, Coroutine):  # leave anything else for asyncio to refuse
            coro = Carried.owning(Carrier(detached=True), coro)
        return original(self, coro, **kwargs)

    return replacement


def _run_in_executor(original: Any) -> Any:
    @functools.wraps(original)
    def replacement(self: Any, executor: Any, func: Any, *args: Any) -> Any:
        # `asyncio.to_thread` hands over `context.run`: where the context goes, the stack goes.
        target = func.func if isinstance(func, functools.partial) else func
        if isinstance(getattr(target, "__self__", None), contextvars.Context):
            func = snapshot().wrap(func)
        return original(self, executor, func, *args)

    return replacement


def _start_thread(original: Any) -> Any:
    @functools.wraps(original)
    def replacement(self: threading.Thread) -> None:
        defaults = [record for record in read().active() if record.kind == "default"]
        if defaults and self.ident is None:
            run = self.run

            def run_with_default() -> None:
                del self.run  # or the thread would keep itself alive
                set_default_device(defaults[-1].value)
                run()

            self.run = run_with_default  # type: ignore[method-assign]
        original(self)

    return replacement


_lock = threading.Lock()
# The original of each attribute that is rebound now.
_applied: dict[tuple[Any, str], Any] = {}


def _get(owner: Any, name: str) -> Any:
    return vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)


def _apply(patches: list[_Patch]) -> None:
    wanted = {(patch.owner, patch.name): patch.replace for patch in patches}
    with _lock:
        for key in _applied.keys() - wanted.keys():
            setattr(*key, _applied.pop(key))
        for key in wanted.keys() - _applied.keys():
            original = _get(*key)
            setattr(*key, wanted[key](original))
            _applied[key] = original


@skip_frame
def install(tasks: bool = True, threads: bool = False) -> None:
    """Makes torch's own spellings keep modestack's rules. For applications, not libraries.

    With `tasks`, each asyncio task has its own scopes. With `threads`, a new thread starts with its
    starter's default device. It holds for the whole process; a later call only changes the options.
    """
    _apply(list(_table(tasks, threads)))
    state = read()
    write(state, state.records)  # adopts a default that torch's setter has left


@skip_frame
def uninstall() -> None:
    """Puts back everything that `install` rebound. The default and open scopes stay."""
    _apply([])
