"""Torch's setter and getter of the default device, as `install()` makes them.

Libraries save the default, set their own, and restore what they saved. Inside a scope the getter
reports the scope's device, so restoring would make that the default for good. We hand out a
distinct object for such an answer, and recognise it when it comes back.
"""

import torch

from ._device import get_default_device, set_default_device
from ._resolve import DeviceLike
from ._stack import read
from ._torch.bodies import with_globals
from ._torch.dynamo import eager, tracing

_torchs_getter = with_globals(torch.get_default_device, vars(torch))  # type: ignore[arg-type]

# For each pair of a scope's device and the default behind it, the object that stands for them.
_answers: dict[tuple[torch.device, torch.device | None], torch.device] = {}


def _default_behind_scope() -> tuple[bool, torch.device | None]:
    """Whether the default is out of sight, and what it is."""
    records = read().records
    default = next((r.value for r in records if r.kind == "default"), None)
    return get_default_device() != (default or torch.device("cpu")), default


@eager
def get() -> torch.device:
    if tracing():
        return get_default_device()
    answer: torch.device = _torchs_getter()
    is_hidden, default = _default_behind_scope()
    return _answers.setdefault((answer, default), torch.device(answer)) if is_hidden else answer


@eager
def set_(device: DeviceLike | None) -> None:
    saved = [default for (_, default), answer in list(_answers.items()) if answer is device]
    if saved and isinstance(device, torch.device) and get_default_device().type == device.type:
        device = saved[0]
    set_default_device(device)


# These replace the code of torch's functions, and so run with torch's globals.


@eager
def setter(device: DeviceLike | None) -> None:
    from modestack._torch_default import set_

    set_(device)


@eager
def getter() -> torch.device:
    from modestack._torch_default import get

    return get()
