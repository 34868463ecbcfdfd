"""Torch's setter and getter of the default device, as `install()` makes them.

Libraries save the default, set their own, and restore what they saved. Inside a scope the getter
reports the scope's device, so restoring would make that the default for good. We hand out a
distinct object for such an answer, and recognise it if it comes back while the scope is open.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch

from modestack._devices.resolve import DeviceLike
from modestack._records import Record
from modestack._scopes.device import get_default_device, set_default_device
from modestack._stack.state import read
from modestack._torch.dynamo import is_dynamo_compiling, skip_frame
from modestack._torch.function_bodies import with_globals
from modestack._torch.function_modes import DeviceContext

_torchs_getter = with_globals(torch.get_default_device, vars(torch))  # type: ignore[arg-type]

# For each scope, the answers given inside it, by the device reported and the default behind that.
_answers: WeakKeyDictionary[Record, dict[tuple[torch.device, Any], torch.device]]
_answers = WeakKeyDictionary()


def _covers_default(record: Record) -> bool:
    return record.kind in ("device", "suspension") or isinstance(record.value, DeviceContext)


@skip_frame
def get() -> torch.device:
    if is_dynamo_compiling():
        return get_default_device()
    answer: torch.device = _torchs_getter()
    records = read().records
    scopes = list(filter(_covers_default, records))
    if not scopes:
        return answer
    default = next((r.value for r in records if r.kind == "default"), None)
    given = _answers.setdefault(scopes[-1], {})
    return given.setdefault((answer, default), torch.device(answer))


@skip_frame
def set_(device: DeviceLike | None) -> None:
    for scope in read().records:
        for (_, default), answer in list(_answers.get(scope, {}).items()):
            if answer is device:
                device = default
    set_default_device(device)


# These replace the code of torch's functions, and so run with torch's globals.


@skip_frame
def setter(device: DeviceLike | None) -> None:
    from modestack._patches.default_device import set_

    set_(device)


@skip_frame
def getter() -> torch.device:
    from modestack._patches.default_device import get

    return get()
