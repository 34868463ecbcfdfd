"""Routes torch's own functions, asyncio and threads through modestack.

`_table` lists every attribute that is rebound, but for the two in `checkpoints`, which `attach`
needs too. Each replacement is built from the original.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from modestack._dispatch.device_mode import DeviceMode
from modestack._patches import checkpoints
from modestack._patches.default_device import getter, setter
from modestack._patches.gate_rules import GATE_RULES
from modestack._patches.transformer_fastpath import with_fast_path
from modestack._records import DefaultDevice
from modestack._scopes.device import set_default_device
from modestack._stack import enter_exit
from modestack._stack.sync import commit, read
from modestack._torch import gates
from modestack._torch.dynamo import skip_frame
from modestack._torch.dynamo_overridable import update_overridable
from modestack._torch.dynamo_transformers import MODULES
from modestack._torch.function_modes import DeviceContext
from modestack._torch.patch_points import interrupt_safe


class _Patch(NamedTuple):
    owner: Any
    name: str
    replace: Callable[[Any], Any]


def _table(tasks: bool, threads: bool) -> Iterator[_Patch]:
    # The functions' code, not the names in `torch`, so that names imported earlier follow.
    yield _Patch(torch.set_default_device, "__code__", lambda _: setter.__code__)
    yield _Patch(torch.get_default_device, "__code__", lambda _: getter.__code__)
    yield _Patch(DeviceContext, "__torch_function__", lambda _: DeviceMode.__torch_function__)
    yield _Patch(torch.overrides, "_pop_mode_temporarily", interrupt_safe)
    for module in MODULES:
        yield _Patch(module, "forward", with_fast_path)
    if tasks:
        yield from _task_patches()
    if threads:
        yield _Patch(threading.Thread, "start", _start_thread)


def _task_patches() -> Iterator[_Patch]:
    import asyncio  # This is slow to import, so it waits until it is asked for.

    from modestack._patches import tasks

    def loop_patches(loop: type) -> Iterator[_Patch]:
        if tasks.makes_tasks(loop):
            yield _Patch(loop, "create_task", tasks.create_task)
            yield _Patch(loop, "run_in_executor", tasks.run_in_executor)

    def patch_new_loop(loop: Any, /, **kwargs: Any) -> None:
        # `modestack run` installs before the program imports uvloop.
        super(asyncio.AbstractEventLoop, loop).__init_subclass__(**kwargs)
        with _lock:
            for patch in loop_patches(loop):
                _rebind(patch)

    for loop in asyncio.AbstractEventLoop.__subclasses__():
        yield from loop_patches(loop)
    hook = classmethod(patch_new_loop)
    yield _Patch(asyncio.AbstractEventLoop, "__init_subclass__", lambda _: hook)
    yield _Patch(asyncio, "Task", tasks.task_class)
    yield _Patch(enter_exit, "before_opening", lambda _: tasks.warn_if_shared)


def _start_thread(original: Any) -> Any:
    @functools.wraps(original)
    def replacement(self: threading.Thread) -> None:
        defaults = [record for record in read().active() if isinstance(record, DefaultDevice)]
        if defaults and self.ident is None:
            run = self.run

            def run_with_default() -> None:
                del self.run  # or the thread would keep itself alive
                set_default_device(defaults[-1].device)
                run()

            self.run = run_with_default  # type: ignore[method-assign]
        original(self)

    return replacement


_lock = threading.Lock()
# What each attribute that is rebound now held before. A class that inherited it held nothing.
_applied: dict[tuple[Any, str], Any] = {}
_INHERITED = object()


def _rebind(patch: _Patch) -> None:
    owner, name = patch.owner, patch.name
    own = vars(owner).get(name, _INHERITED) if isinstance(owner, type) else getattr(owner, name)
    setattr(owner, name, patch.replace(getattr(owner, name) if own is _INHERITED else own))
    _applied[owner, name] = own


def _apply(patches: list[_Patch]) -> None:
    wanted = {(patch.owner, patch.name): patch for patch in patches}
    with _lock:
        for key in _applied.keys() - wanted.keys():
            if (original := _applied.pop(key)) is _INHERITED:
                delattr(*key)
            else:
                setattr(*key, original)
        for key in wanted.keys() - _applied.keys():
            _rebind(wanted[key])


@skip_frame
def install(tasks: bool = True, threads: bool = False, native: bool | None = None) -> None:
    """Makes torch's own functions keep modestack's rules. For applications, not libraries.

    With `tasks`, each asyncio task has its own scopes. With `threads`, a new thread starts with its
    starter's default device. It holds for the whole process; a later call only changes the options.

    `native` is for the extension that speeds up calls that no layer wants: None turns it on if it
    is available, True raises `RuntimeError` if it is not, and False leaves it off.
    """
    if native is not None and not isinstance(native, bool):
        raise TypeError(f"native must be None, True or False, not {native!r}")
    why_off = "native is False" if native is False else gates.why_off()
    if native and why_off:
        raise RuntimeError(f"modestack's native module cannot be turned on: {why_off}.")
    _apply(list(_table(tasks, threads)))
    checkpoints.update(installed=True)
    if why_off:
        gates.turn_off()
    else:
        gates.turn_on(GATE_RULES)
    update_overridable()
    commit(read())  # This adopts a default that torch's setter has left.


@skip_frame
def uninstall() -> None:
    """Puts back everything that `install` rebound. The default and open scopes stay."""
    gates.turn_off()
    _apply([])
    checkpoints.update(installed=False)
