"""``torch.sim``: what ``torch.cuda`` is to CUDA. torch looks these names up as it needs them."""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist

from modestack._torch import private_names
from modestack._torch.dynamo import skip_frame
from modestack._torch.sim.generator import SimGenerator
from modestack._torch.sim.syncs import get_sync_debug_mode as get_sync_debug_mode
from modestack._torch.sim.syncs import set_sync_debug_mode as set_sync_debug_mode

with private_names():
    from torch._C import DisableTorchFunction, DispatchKey, _DisableTorchDispatch

_COUNT = 2
_owner = os.getpid()
_current = threading.local()
_initialized = True  # `checkpoint` replays the random state only of a module that says this.

Where = torch.device | str | int | None


default_generators = tuple(map(SimGenerator, range(_COUNT)))

# Libraries look for these on the device's module as well as on `torch.accelerator`.
empty_cache = torch.accelerator.empty_cache
max_memory_allocated = torch.accelerator.max_memory_allocated
max_memory_reserved = torch.accelerator.max_memory_reserved
mem_get_info = torch.accelerator.get_memory_info
memory_allocated = torch.accelerator.memory_allocated
memory_reserved = torch.accelerator.memory_reserved
memory_stats = torch.accelerator.memory_stats
reset_accumulated_memory_stats = torch.accelerator.reset_accumulated_memory_stats
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return not _is_in_bad_fork()


def device_count() -> int:
    return _COUNT


def current_device() -> int:
    return index_of(None)


def set_device(device: Where) -> None:
    if isinstance(device, int) and device < 0:  # torch's way of saying "leave it"
        return
    _current.index = index_of(device)
    if _current.index:
        _make_to_follow_the_current_index()


@contextlib.contextmanager
def device(device: Where) -> Iterator[None]:
    previous = _exchange_device(device)
    try:
        yield
    finally:
        set_device(previous)


# sim has no queue of work: there is one stream, and nothing to wait for. FSDP asks for these.
def current_stream(device: Where = None, priority: int = 0) -> torch.Stream:
    return torch.Stream(torch.device("sim", 0))


Stream = current_stream
Event = functools.partial(torch.Event, "sim")
stream = contextlib.nullcontext


on_synchronize: list[Callable[[], None]] = []  # Each waits for work that runs beside the kernels.


def synchronize(device: Where = None) -> None:
    index_of(device)
    for wait in on_synchronize:
        wait()


def manual_seed_all(seed: int) -> None:
    for generator in default_generators:
        generator.counter = None
        generator.manual_seed(seed)


def get_rng_state(device: Where = None) -> torch.Tensor:
    generator = default_generators[index_of(device)]
    with DisableTorchFunction(), _DisableTorchDispatch():
        if generator.counter is None and _dtensor_tracks_randomness():
            generator.count_from(int(torch.randint(2**62, (), generator=generator)), 0)
        if generator.counter is None:
            return generator.get_state()
        return torch.tensor(generator.counter).view(torch.uint8)


def set_rng_state(new_state: torch.Tensor, device: Where = None) -> None:
    generator = default_generators[index_of(device)]
    with DisableTorchFunction(), _DisableTorchDispatch():
        if new_state.nbytes == 16:
            generator.count_from(*new_state.view(torch.int64).tolist())
        else:
            generator.counter = None
            generator.set_state(new_state)


def _dtensor_tracks_randomness() -> bool:
    module = sys.modules.get("torch.distributed.tensor._random")
    return getattr(module, "_rng_tracker", None) is not None


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def index_of(device: Where) -> int:
    """The index that `device` means now. Every use of the device comes through here."""
    if _is_in_bad_fork():
        raise RuntimeError(
            "Cannot re-initialize sim in forked subprocess. To use sim with multiprocessing, "
            "use the 'spawn' start method and call enable_sim() in the child."
        )
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    if index is None:
        return getattr(_current, "index", 0)
    if not 0 <= index < _COUNT:
        raise RuntimeError(f"sim error: invalid device ordinal {index}; there are {_COUNT} devices")
    return index


def _is_in_bad_fork() -> bool:
    return os.getpid() != _owner


def _exchange_device(device: Where) -> int:
    previous = current_device()
    set_device(device)
    return previous


@functools.cache
def _make_to_follow_the_current_index() -> torch.library.Library:
    """`x.to("sim")` asks C++ for the index, and is always told 0. Fill it in before it asks.

    This puts Python into every `.to(device)`, so it waits until an index other than 0 is current.
    """

    def with_index(value: object) -> Any:
        is_open = isinstance(value, torch.device) and value.type == "sim" and value.index is None
        return torch.device("sim", current_device()) if is_open else value

    @skip_frame
    def to(op: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs = {name: with_index(value) for name, value in kwargs.items()}
        with DisableTorchFunction():
            return op._op_dk(
                DispatchKey.CompositeImplicitAutograd, *map(with_index, args), **kwargs
            )

    library = torch.library.Library("aten", "IMPL")
    for op in (torch.ops.aten.to.device, torch.ops.aten.to.dtype_layout):
        for key in ("CPU", "AutogradCPU", "PrivateUse1", "AutogradPrivateUse1"):
            library.impl(op, functools.partial(to, op), key)
    return library


class _OnOwnDevice:
    """For a method that counts on a C++ guard to make its tensor's index the current one.

    The class still gives the method itself, which is what modes are sent and know it by.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        @functools.wraps(method)
        @skip_frame
        def guarded(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
            with DisableTorchFunction():
                own = tensor.device
            with device(own.index) if own.type == "sim" else contextlib.nullcontext():
                return method(tensor, *args, **kwargs)

        self.method, self.guarded = method, guarded

    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Any:
        # Dynamo keeps out of what looks like a tensor's own bound method.
        return self.method if tensor is None else MethodType(self.guarded, tensor)


def take_over_accelerator() -> None:
    """To torch's C++, a Python backend has one index, which cannot be set."""
    global _owner
    _owner = os.getpid()
    manual_seed_all(torch.initial_seed())
    replacements = {
        "_accelerator_getDeviceIndex": current_device,
        "_accelerator_setDeviceIndex": set_device,
        "_accelerator_exchangeDevice": _exchange_device,
        "_accelerator_maybeExchangeDevice": _exchange_device,
        "_accelerator_synchronizeDevice": synchronize,
    }
    vars(torch._C).update(replacements)
    with private_names():  # Dynamo copies Tensor's dict on import, and must find the methods there
        importlib.import_module("torch._dynamo.variables.tensor")
    for name in ("new", "new_tensor"):
        setattr(torch.Tensor, name, _OnOwnDevice(getattr(torch.Tensor, name)))

    if dist.is_available():
        dist.Backend.backend_capability["gloo"].append("sim")
