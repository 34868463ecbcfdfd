"""Where a tensor's data is, and the parts of a wrapper subclass."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from modestack._torch import private_names
from modestack._torch.disable import modes_disabled, no_torch_function
from modestack._torch.subclasses import is_wrapper
from modestack._torch.trees import leaves

with private_names():
    from torch._C import _set_conj, _set_neg

    # Kernels that read an index or a length straight from memory, above the dispatch modes.
    READ_DIRECTLY: tuple[Any, ...]
    READ_DIRECTLY = (torch._pad_packed_sequence, torch._pack_padded_sequence)
    if pointer := getattr(Tensor, "const_data_ptr", None):  # not in every release
        READ_DIRECTLY += (pointer,)

__all__ = ["READ_DIRECTLY"]

_T = TypeVar("_T", bound=Tensor)


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold the data of a subclass or of a sparse tensor."""
    if is_wrapper(tensor):
        flatten = getattr(tensor, "__tensor_flatten__", None)
        names = flatten()[0] if flatten else vars(tensor)
        return leaves([getattr(tensor, name) for name in names])
    if tensor.layout is torch.strided or tensor.is_mkldnn:
        return []
    with modes_disabled():
        if tensor.layout is torch.sparse_coo:
            return [tensor._values(), tensor._indices()]
        return [tensor.values()]


def identity(holder: Tensor | torch.UntypedStorage) -> int:
    """Unlike `id`, the same for every Python object that stands for it."""
    return holder._cdata


def wrapper_like(cls: type[_T], inner: Tensor) -> _T:
    """A `cls` with the metadata of `inner`."""
    with torch.inference_mode(inner.is_inference()):
        wrapper = Tensor._make_wrapper_subclass(
            cls,
            inner.shape,
            strides=inner.stride(),
            storage_offset=inner.storage_offset(),
            dtype=inner.dtype,
            device=inner.device,
        )
    _set_conj(wrapper, inner.is_conj())
    _set_neg(wrapper, inner.is_neg())
    follow(wrapper, inner)
    return wrapper


def follow(wrapper: Tensor, inner: Tensor) -> None:
    """Gives a wrapper the memory and the geometry that `inner` has now."""
    with no_torch_function():
        geometry = inner.shape, inner.stride(), inner.storage_offset()
    with modes_disabled():
        if not is_wrapper(inner):
            torch._functionalize_unsafe_set(wrapper, inner)
        if (wrapper.shape, wrapper.stride(), wrapper.storage_offset()) != geometry:
            wrapper.as_strided_(*geometry)
