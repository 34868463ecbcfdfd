"""Torch's setter and getter of the default device, as `install()` makes them.

Libraries save the default, set their own, and restore what they saved. Inside a scope the getter
reports the scope's device, so restoring would make that the default for good. We hand out a
distinct object for such an answer, and recognise it if it comes back while the scope is open.
"""

from weakref import WeakKeyDictionary

import torch

from modestack._devices.resolve import DeviceLike
from modestack._records import DefaultDevice, DeviceScope, ModeRecord, Suspension
from modestack._scopes.device import get_default_device, set_default_device
from modestack._stack.state import MaskedDeviceContext, PinnedDevice, State
from modestack._stack.sync import read, sweep
from modestack._torch.dynamo import break_graph, is_dynamo_compiling, skip_frame
from modestack._torch.function_bodies import with_globals
from modestack._torch.function_modes import (
    DeviceContext,
    entries,
    global_device_context,
    replace,
    set_current_device,
    set_global_device_context,
    thread_state,
)
from modestack._torch.patch_points import is_fullgraph

_torchs_getter = with_globals(torch.get_default_device, vars(torch))  # type: ignore[arg-type]

# For each scope, the answers given inside it, by the device reported and the default behind that.
_answers: WeakKeyDictionary[object, dict[tuple[torch.device, torch.device | None], torch.device]]
_answers = WeakKeyDictionary()


def _covering(state: State) -> list[object]:
    """The open scopes that may keep the default from showing."""
    scopes: list[object] = []
    for record in state.records:
        if isinstance(record, DeviceScope | Suspension):
            scopes.append(record)
        elif isinstance(record, ModeRecord) and isinstance(record.mode, DeviceContext):
            scopes.append(record.mode)  # `with torch.device` gets a new record at each read.
    return scopes


@skip_frame
def get() -> torch.device:
    if is_dynamo_compiling():
        return get_default_device()
    sweep()
    answer: torch.device = _torchs_getter()
    state = read()
    scopes = _covering(state)
    if not scopes:
        return answer
    default = next((r.device for r in state.records if isinstance(r, DefaultDevice)), None)
    given = _answers.setdefault(scopes[-1], {})
    return given.setdefault((answer, default), torch.device(answer))


@skip_frame
def set_(device: DeviceLike | None) -> None:
    if is_dynamo_compiling():
        _set_traced(device)
        return
    for scope in _covering(read()):
        for (_, default), answer in list(_answers.get(scope, {}).items()):
            if answer is device:
                device = default
    set_default_device(device)


def _set_traced(device: DeviceLike | None) -> None:
    """Dynamo traces torch's own setter, so this leaves what that would, for `read` to adopt.

    As in torch, the change takes effect after the graph has run, so a factory that was traced with
    no default still meets the old one. A graph break is therefore better, where one is allowed.
    """
    if not is_fullgraph():
        break_graph()
    stack, state, old = entries(), thread_state(), global_device_context()
    records = state.records if state is not None else ()
    rest = [entry for entry in stack if entry is not old]
    if (
        (isinstance(device, str) and device == "auto")
        or any(isinstance(record, (DeviceScope, Suspension)) for record in records)
        or any(isinstance(entry, (DeviceContext, MaskedDeviceContext)) for entry in rest)
        or (old is not None and len(rest) == len(stack))
    ):
        break_graph()
    new = None if device is None else DeviceContext(device)
    if isinstance(old, PinnedDevice):
        old.records[0].closed = True
    replace(rest if new is None else [new, *rest])
    set_global_device_context(new)
    set_current_device(None if new is None else new.device)


# These replace the code of torch's functions, and so run with torch's globals.


@skip_frame
def setter(device: DeviceLike | None) -> None:
    from modestack._patches.default_device import set_

    set_(device)


@skip_frame
def getter() -> torch.device:
    from modestack._patches.default_device import get

    return get()
