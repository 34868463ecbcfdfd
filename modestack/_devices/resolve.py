"""Turns what the user wrote for a device into a `torch.device`."""

import os
from typing import Any

import torch

DeviceLike = str | int | torch.device

_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")

# Scopes share these objects, because comparing two devices takes a twentieth of a factory's time.
NOT_ACCELERATORS = CPU, META = torch.device("cpu"), torch.device("meta")


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def resolve(device: DeviceLike) -> torch.device:
    """The device for a scope. Starts no backend."""
    if type(device) is torch.device:
        return CPU if device == CPU else device
    if isinstance(device, bool) or not isinstance(device, str | int):
        raise TypeError(
            f"{device!r} is not a device: pass a string such as 'cuda:0', an index or a "
            "torch.device"
        )
    if device in ("cpu", "meta"):
        return CPU if device == "cpu" else META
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
        return _claim_accelerator()
    return resolve(device)


def _claim_accelerator() -> torch.device:
    """This process's accelerator, made the current one so that nothing goes to index 0."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return CPU
    index = _launcher_index(accelerator.type, torch.accelerator.device_count())
    if index is None:
        index = torch.accelerator.current_device_index()
    torch.accelerator.set_device_index(index)
    return torch.device(accelerator.type, index)


def _launcher_index(device_type: str, count: int) -> int | None:
    name = next((name for name in _LOCAL_RANKS if os.environ.get(name)), None)
    if name is None:
        return None
    value = os.environ[name]
    if not value.strip().isdecimal():
        raise ValueError(f"'auto' takes its index from {name}, but {value!r} is not an index")
    if count == 1 and name != "LOCAL_RANK":  # SLURM and MPI may show each task only its own device
        return 0
    if int(value) >= count:
        raise RuntimeError(
            f"'auto' takes its index from {name}={value}, but this process sees only {count} "
            f"{device_type} device(s). Start fewer processes on each node, or name a device."
        )
    return int(value)


def with_current_index(device: torch.device) -> torch.device:
    """A device with no index follows the current one. Asking must not start the backend."""
    if device.type == "mps":  # It has one device, and no notion of a current one.
        return torch.device("mps", device.index or 0)
    backend: Any = getattr(torch, device.type, None) if device.index is None else None
    if hasattr(backend, "is_initialized") and device.type != "cpu" and backend.is_initialized():
        return torch.device(device.type, backend.current_device())
    return device
