"""Which operators touch which tensors' data, and the parts of a wrapper subclass."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from modestack._torch import private_names
from modestack._torch.disable import modes_disabled, no_torch_function

with private_names():
    from torch._C import _SchemaInfo, _set_conj, _set_neg
    from torch._ops import OpOverload

    # Kernels that read an index or a length straight from memory, above the dispatch modes.
    READ_DIRECTLY: tuple[Any, ...]
    READ_DIRECTLY = (torch._pad_packed_sequence, torch._pack_padded_sequence)
    if pointer := getattr(Tensor, "const_data_ptr", None):  # not in every release
        READ_DIRECTLY += (pointer,)

__all__ = ["READ_DIRECTLY"]

_T = TypeVar("_T", bound=Tensor)
_METADATA = ("is_same_size", "is_set_to", "is_pinned", "is_contiguous", "record_stream", "size")
# In inference mode these arrive whole. They take only metadata from `other`.
_TEMPLATED = ("view_as", "expand_as", "reshape_as", "type_as", "to")
# These reach past a tensor's own elements, or may move its storage from under other views.
_BEYOND = ("resize_", "resize_as_", "set_", "as_strided_copy", "as_strided_scatter")


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


class Access:
    """What an operator does to the data of its arguments. Get one from `access`."""

    def __init__(self, op: OpOverload) -> None:
        schema, name = op._schema, op.overloadpacket.__name__
        self.names = [argument.name for argument in schema.arguments]
        # This knows more than the schema: batch norm writes its running statistics.
        info = _SchemaInfo(schema)
        self.written = {name for name in self.names if info.is_mutable(name)}
        self.viewed = {a.name for a in schema.arguments if a.alias_info} - self.written
        if op.namespace == "c10d":  # these schemas mark no writes
            self.written = {n for n in self.names if name != "send" and "input" not in n}
        like = name.endswith("_like") or name.startswith(("new_", "sym_"))
        if op.namespace == "prim" or (op.namespace == "aten" and (like or name in _METADATA)):
            self.ignored = {self.names[0]} if self.names else set()
        elif op.namespace == "aten" and name == "result_type":
            self.ignored = set(self.names)
        else:
            self.ignored = {"other"} if op.namespace == "aten" and name in _TEMPLATED else set()
        self._beyond = op.namespace == "aten" and name in _BEYOND
        self._outs = [argument.name for argument in schema.arguments if argument.is_out]

    def whole_storages(self, arguments: dict[str, Any]) -> list[Tensor]:
        """The tensors of which the call may touch any of the storage."""
        if self._beyond:
            return tensors_in(list(arguments.values()))
        if not self._outs:
            return []
        with no_torch_function():  # an empty `out` is resized
            outs = tensors_in([arguments.get(name) for name in self._outs])
            return [out for out in outs if out.numel() == 0]

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False)) | kwargs


@cache
def access(op: Callable[..., Any]) -> Access | None:
    """None for a higher-order operator, which has no schema."""
    return Access(op) if isinstance(op, OpOverload) else None


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold the data of a subclass or of a sparse tensor."""
    if is_wrapper(tensor):
        flatten = getattr(tensor, "__tensor_flatten__", None)
        names = flatten()[0] if flatten else vars(tensor)
        return tensors_in([getattr(tensor, name) for name in names])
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
