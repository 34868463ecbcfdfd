"""Turns what the user wrote for a device into a `torch.device`."""

import torch

DeviceLike = str | int | torch.device


def resolve(device: DeviceLike) -> torch.device:
    """The device for a scope. Starts no backend."""
    if type(device) is torch.device:
        return device
    if isinstance(device, bool) or not isinstance(device, str | int):
        raise TypeError(
            f"{device!r} is not a device: pass a string such as 'cuda:0', an index or a "
            "torch.device"
        )
    if device == "auto":
        raise ValueError(
            "'auto' also selects the process's current device, which a scope cannot undo: "
            "use modestack.set_default_device('auto')"
        )
    try:
        return torch.device(device)
    except RuntimeError as error:
        error.add_note(
            f"modestack: {device!r} is not a device that torch knows here. Pass one such as "
            "'cpu', 'meta' or 'cuda:0'. Nothing was changed."
        )
        raise


def resolve_default(device: DeviceLike) -> torch.device:
    """The device for `set_default_device`, which also takes "auto"."""
    if isinstance(device, str) and device == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    return resolve(device)
