"""sim's memory. A sim storage points into a cpu storage, which it owns through `.host`."""

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from modestack._torch import private_names
from modestack._torch.sim import autocast, runtime
from modestack._torch.sim.memory_stats import Allocation

with private_names():
    from torch._C import (
        DisableTorchFunction,
        DispatchKey,
        DispatchKeySet,
        _construct_storage_from_data_pointer,
        _DisableTorchDispatch,
        _ExcludeDispatchKeyGuard,
        _set_conj,
        _set_neg,
    )

aten = torch.ops.aten
CPU = torch.device("cpu")
# The cpu kernels of views and of `set_` touch sizes and strides only, so they serve any device.
CPU_KERNEL = DispatchKeySet(DispatchKey.CPU)
CAN_RESIZE_STORAGE = hasattr(UntypedStorage, "_swap_data_ptr_")  # not on 2.11

_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU) | autocast.KEY


class _ThreadState(threading.local):
    in_kernel = False


_thread = _ThreadState()


@contextmanager
def as_kernel() -> Iterator[None]:
    """No mode sees what a real kernel does inside, so none may see what ours do."""
    was_in_kernel = _thread.in_kernel
    try:
        _thread.in_kernel = True
        with DisableTorchFunction(), _DisableTorchDispatch(), _ExcludeDispatchKeyGuard(_AUTOCAST):
            yield
    finally:
        _thread.in_kernel = was_in_kernel


def in_kernel() -> bool:
    return _thread.in_kernel


def resolve(device: runtime.Where) -> torch.device:
    return torch.device("sim", runtime.index_of(device))


def host_of(storage: UntypedStorage) -> UntypedStorage:
    # torch keeps a storage's Python object, attributes and all, for as long as the storage lives.
    host: Any = vars(storage).get("host")
    if host is None:  # C++ made it, to borrow the memory of one of ours: pickling does
        host = _construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return host  # type: ignore[no-any-return]


def on_host(tensor: Tensor) -> Tensor:
    """A cpu tensor over the memory of a sim one."""
    runtime.index_of(tensor.device)
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return _lay_out(view, host_of(tensor.untyped_storage()), like=tensor)


def on_device(host: Tensor, device: torch.device) -> Tensor:
    """A sim tensor that takes over the memory of a cpu one."""
    if host.layout != torch.strided or host.is_nested or host.is_quantized:
        raise NotImplementedError("sim holds dense tensors only")
    tensor = aten.as_strided.default.redispatch(CPU_KERNEL, _seed(device, host.dtype), [0], [1])
    return _lay_out(tensor, _storage_over(host.untyped_storage(), device), like=host)


def follow(tensor: Tensor, host: Tensor) -> None:
    """Repeats on `tensor` any resizing that a kernel did to its host view."""
    storage, memory = tensor.untyped_storage(), host.untyped_storage()
    if (storage.data_ptr(), storage.nbytes()) != (memory.data_ptr(), memory.nbytes()):
        if CAN_RESIZE_STORAGE:
            _repoint(storage, memory)
        else:
            storage = _storage_over(memory, tensor.device)
    elif (tensor.shape, tensor.stride()) == (host.shape, host.stride()):
        return
    _lay_out(tensor, storage, like=host)


def _lay_out(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> Tensor:
    aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )
    _set_conj(tensor, like.is_conj())
    _set_neg(tensor, like.is_neg())
    return tensor


def _storage_over(host: UntypedStorage, device: torch.device) -> UntypedStorage:
    return _own(_pointing_to(host, device), host)


def _pointing_to(host: UntypedStorage, device: torch.device) -> UntypedStorage:
    return _construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())  # type: ignore[return-value]


def _own(storage: UntypedStorage, host: UntypedStorage) -> UntypedStorage:
    vars(storage).update(host=host, allocation=Allocation(storage.device.index, host.nbytes()))
    return storage


def _repoint(storage: Any, host: UntypedStorage) -> None:
    # torch swaps memory only with an empty storage or one of the same size.
    storage._swap_data_ptr_(_pointing_to(_new_host(0), storage.device))
    storage._swap_data_ptr_(_pointing_to(host, storage.device))
    _own(storage, host)


def _new_host(nbytes: int) -> UntypedStorage:
    return UntypedStorage(nbytes, device=CPU)


class _Seed(Tensor):
    """Making a wrapper subclass is the only way, from Python, to a tensor on index 1."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def _seed(device: torch.device, dtype: torch.dtype) -> Tensor:
    # A view has the dispatch keys of its base, and those depend on inference mode.
    return _cached_seed(device, dtype, torch.is_inference_mode_enabled())


@functools.cache
def _cached_seed(device: torch.device, dtype: torch.dtype, inference: bool) -> Tensor:
    return Tensor._make_wrapper_subclass(_Seed, (0,), dtype=dtype, device=device)


def _send(storage: UntypedStorage) -> Any:
    """Sends a copy. torch's own attempt would fail in a queue's thread, and hang the receiver."""
    if storage.device.type != "sim":
        return reduce_storage(storage)
    # As bytes: shared memory for a temporary copy would be gone before a spawned child opened it.
    return _receive, (ctypes.string_at(storage.data_ptr(), storage.nbytes()), storage.device)


def _receive(data: bytes, device: torch.device) -> UntypedStorage:
    host = _new_host(len(data))
    ctypes.memmove(host.data_ptr(), data, len(data))
    return _storage_over(host, resolve(device))


def take_over_storages() -> None:
    """A Python backend has no allocator, which `torch.load` and `deepcopy` would crash for."""
    base: Any = torch._C.StorageBase

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != "sim":
            return base.__new__(cls, *args, **kwargs)
        return _storage_over(base.__new__(cls, *args), resolve(device))

    def resize_(self: UntypedStorage, nbytes: int) -> Any:
        if self.device.type != "sim":
            return base.resize_(self, nbytes)
        if not CAN_RESIZE_STORAGE:
            raise NotImplementedError(f"sim cannot resize a storage on torch {torch.__version__}")
        _repoint(self, base.resize_(host_of(self), nbytes))
        return self

    def new_empty(self: UntypedStorage) -> Any:
        return UntypedStorage(device=self.device) if self.device.type == "sim" else base.new(self)

    for name, method in {
        "__new__": staticmethod(new),
        "resize_": resize_,
        "new": new_empty,
    }.items():
        setattr(UntypedStorage, name, method)
    ForkingPickler.register(UntypedStorage, _send)
