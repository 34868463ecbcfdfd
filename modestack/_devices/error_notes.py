"""The note for an error that the default device may have caused."""

import re

from modestack._callsite import where
from modestack._torch.function_modes import DeviceContext

_PREFIX = "modestack: the default device here is"

# torch has no exception class for a device mismatch, and words it in several ways.
_MISMATCH = re.compile(
    r"same device|two (different )?devices|expected device|different (device )?from other tensors"
    r"|(weight|bias) type \(.*\) should be the same|device type for generator|device type tensor"
    r"|\bcpu\b.* but (got|found)|but (got|found).*\bcpu\b|on (the )?cpu\b|torch\.ByteTensor",
    re.IGNORECASE,
)


def note_mismatch(error: Exception, device_mode: DeviceContext) -> None:
    """Adds the note if `error` is about tensors on the wrong devices. A cpu default causes none."""
    is_torchs = isinstance(error, RuntimeError | TypeError | ValueError)
    if is_torchs and device_mode.device.type != "cpu" and _MISMATCH.search(str(error)):
        note_default(error, device_mode)


def note_default(error: Exception, device_mode: DeviceContext) -> None:
    """Says what the default is, where it was set, and how to make a tensor on the cpu."""
    if any(note.startswith(_PREFIX) for note in getattr(error, "__notes__", ())):
        return  # The innermost call has added it.
    device, site = device_mode.device, where(getattr(device_mode, "site", None))
    origin = f"set at {site}" if site else "set through torch"
    note = f"{_PREFIX} '{device}', {origin}."
    if device.type != "cpu":
        note += (
            " To make a tensor on the cpu, pass device='cpu' or make it inside "
            "`with modestack.device('cpu'):`."
        )
    error.add_note(note)
