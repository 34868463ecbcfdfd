"""A short cut for the commonest scope: an `ms.device` that is opened and closed in order.

It swaps the pin and does nothing else. The new pin holds what it takes to write the scope's record,
which happens only if something reads the stack before the scope ends.
"""

import sys
from collections.abc import Sequence

import torch
from torch.overrides import TorchFunctionMode

from modestack._callsite import caller
from modestack._stack.state import MaskedDeviceContext, PinnedDevice
from modestack._torch.function_modes import (
    DeviceContext,
    depth,
    entries,
    entry_at,
    notes,
    pop,
    push,
    record_of_default,
    replace,
)

_new = object.__new__
_GO_BETWEENS = frozenset({"wrapper", "steps", "open", "enter_context", "__enter__"})


def enter(owner: object, device: torch.device) -> bool:
    """Opens the scope, unless that takes more than a new pin."""
    under = getattr(record_of_default, "device_context", None)
    size = depth()
    if under is not None and not (size and entry_at(0) is under and type(under) is PinnedDevice):
        return False
    pin = _new(PinnedDevice)
    above: Sequence[TorchFunctionMode] = ()
    if size == 0:
        push(pin)
    elif size == 1 and under is not None:
        pop()
        push(pin)
    else:
        above = entries()[under is not None :]
        if any(isinstance(entry, DeviceContext | MaskedDeviceContext) for entry in above):
            return False
        replace([pin, *above])
    frame = sys._getframe(2)
    code = frame.f_code
    pin.device = device
    pin.site = caller() if code.co_name in _GO_BETWEENS else (code.co_filename, frame.f_lineno)
    pin.quick = owner, under, above, notes.state
    record_of_default.device_context = pin
    return True


def leave(owner: object) -> bool:
    """Closes the scope, if `enter` opened it and all is as it was then."""
    pin = getattr(record_of_default, "device_context", None)
    if type(pin) is not PinnedDevice or pin.quick is None:
        return False
    opener, under, above, state = pin.quick
    if opener is not owner or state is not notes.state:
        return False
    if above:
        if entries() != [pin, *above]:
            return False
        replace([under, *above] if under else above)
    else:
        if depth() != 1 or entry_at(0) is not pin:
            return False
        pop()
        if under is not None:
            push(under)
    record_of_default.device_context = under
    return True
