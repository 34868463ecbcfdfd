"""What each device type supports, and the decision whether a test may run on it."""

import difflib
import enum
import importlib.util
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from unittest import SkipTest

import torch.distributed as dist

from modestack._torch import sim
from modestack.testing._devices import accelerator_type, present_types


class Capability(enum.StrEnum):
    """The built-in capabilities. Each is equal to its name as a string."""

    DISTRIBUTED_BACKEND = "distributed.backend"
    DISTRIBUTED_DTENSOR = "distributed.dtensor"
    DISTRIBUTED_FSDP = "distributed.fsdp"
    DISTRIBUTED_FSDP1 = "distributed.fsdp1"
    DISTRIBUTED_FSDP2 = "distributed.fsdp2"
    DISTRIBUTED_SHARDED_TENSOR = "distributed.sharded_tensor"
    SAFETENSORS = "safetensors"
    STREAM = "stream"
    NON_BLOCKING_COPY = "non_blocking_copy"
    PINNED_MEMORY = "pinned_memory"


class CapabilityError(LookupError):
    """A capability that nobody knows, or that a device has not declared either way."""


Support = bool | Callable[[], bool]

_PARTS: dict[str, tuple[str, ...]] = {
    Capability.DISTRIBUTED_FSDP: (Capability.DISTRIBUTED_FSDP1, Capability.DISTRIBUTED_FSDP2)
}
_declared: dict[str, dict[str, Support]] = {}

# The plugin's choice for the running test, so that the decorator does not overrule it.
device_under_test: str | None = None


def register_capabilities(device_type: str, capabilities: Mapping[str, Support]) -> None:
    """Declares what `device_type` supports, on top of anything declared for it before.

    A value is a bool, or a function of no arguments that is asked whenever a test needs to know.
    Names need not be built in.
    """
    if not isinstance(device_type, str) or not device_type.isidentifier():
        raise ValueError(f"Expected a device type such as 'cuda', got {device_type!r}")
    if not isinstance(capabilities, Mapping):
        raise TypeError(f"Expected a mapping of names to bools, got {capabilities!r}")
    for name, support in capabilities.items():
        if not isinstance(name, str) or not (isinstance(support, bool) or callable(support)):
            raise TypeError(f"Expected a name with a bool or a function, got {name!r}: {support!r}")
    declared = _declared.setdefault(device_type, {})
    for name in sorted(capabilities, key=lambda name: name not in _PARTS):  # parts override wholes
        declared.update(dict.fromkeys(map(str, _PARTS.get(name, [name])), capabilities[name]))


def declared_types() -> list[str]:
    return list(_declared)


def known_names() -> list[str]:
    added = (name for declared in _declared.values() for name in declared)
    return list(dict.fromkeys([*map(str, Capability), *added]))


def supports(device_type: str, name: str) -> bool | None:
    """None if the device has not said."""
    declared = _declared.get(device_type, {})
    parts = _PARTS.get(name, [name])
    if any(part not in declared for part in parts):
        return None
    return all(answer() if callable(answer := declared[part]) else answer for part in parts)


def check_names(names: tuple[object, ...]) -> None:
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"requires_capability takes one or more capability names, got {names!r}")


def admit(names: Iterable[str], device_type: str | None = None) -> None:
    """Raises `SkipTest` if a capability is unsupported, unless there is a mistake to raise for."""
    device_type = device_type or device_under_test or present_types()[-1]
    answers = {str(name): supports(device_type, name) for name in names}
    for name, answer in answers.items():
        if name not in known_names():
            raise CapabilityError(f"Unknown capability {name!r}. {_suggestion(name)}")
        if answer is None:
            raise CapabilityError(
                f"Device {device_type!r} has not declared the capability {name!r}. Declare it "
                f"with register_capabilities({device_type!r}, {{{name!r}: True or False}})."
            )
    if missing := [name for name, answer in answers.items() if not answer]:
        raise SkipTest(f"{device_type} does not support {', '.join(missing)}")


def _suggestion(name: str) -> str:
    known = known_names()
    full_names = {full.rpartition(".")[2]: full for full in known} | {full: full for full in known}
    if close := difflib.get_close_matches(name.lower(), full_names, n=1):
        return f"Did you mean {full_names[close[0]]!r}?"
    return f"The known ones are {', '.join(known)}."


def _has_backend(name: str) -> bool:
    return dist.is_available() and dist.is_backend_available(name)


def _declare(device_type: str, backend: str, *lacking: Capability) -> None:
    capabilities: dict[str, Support] = {
        name: partial(_has_backend, backend) if name.startswith("distributed.") else True
        for name in Capability
    }
    capabilities[Capability.SAFETENSORS] = lambda: bool(importlib.util.find_spec("safetensors"))
    register_capabilities(device_type, capabilities | dict.fromkeys(lacking, False))


_declare("cpu", "gloo", Capability.STREAM)
_declare("cuda", "nccl")
_declare("xpu", "xccl")
_declare(
    "sim",
    "gloo",
    Capability.DISTRIBUTED_SHARDED_TENSOR,
    Capability.STREAM,
    Capability.PINNED_MEMORY,
)
if not sim.memory.CAN_RESIZE_STORAGE:  # which is how FSDP frees a gathered parameter
    register_capabilities("sim", {Capability.DISTRIBUTED_FSDP: False})
# Host memory is pinned by the accelerator's driver.
register_capabilities(
    "cpu", {Capability.PINNED_MEMORY: lambda: accelerator_type() in ("cuda", "xpu")}
)
