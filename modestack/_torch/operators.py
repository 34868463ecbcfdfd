"""Operators as the dispatcher sees them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from modestack._torch import private_names
from modestack._torch.disable import no_torch_function
from modestack._torch.trees import leaves

with private_names():
    from torch._C import (
        DispatchKey,
        _dispatch_has_kernel,
        _dispatch_has_kernel_for_dispatch_key,
        _SetExcludeDispatchKeyGuard,
    )
    from torch._decomp import decomposition_table
    from torch._ops import OpOverload, OpOverloadPacket

    foreach_norm = torch.ops.aten._foreach_norm.Scalar

__all__ = ["OpOverload", "foreach_norm"]

_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_METADATA = ("is_same_size", "is_set_to", "is_pinned", "is_contiguous", "record_stream", "size")
# In inference mode these are not decomposed. They take only metadata from `other`.
_TEMPLATED = ("view_as", "expand_as", "reshape_as", "type_as", "to")
# These reach past a tensor's own elements, or may move its storage from under other views.
_BEYOND = ("resize_", "resize_as_", "set_", "as_strided_copy", "as_strided_scatter")
_KEEP_STATISTICS = ("backward", "functional", "no_training", "no_update")


class Operator:
    """What an operator's schema and tags say about it. Get one from `describe`."""

    def __init__(self, op: OpOverload) -> None:
        self.op = op
        self.namespace = op.namespace
        self.name = op.overloadpacket.__name__
        self._arguments = op._schema.arguments
        self._names = [argument.name for argument in self._arguments]
        self._outs = [argument.name for argument in self._arguments if argument.is_out]
        self.has_out = bool(self._outs)
        # The names of the arguments whose data it writes, views, and does not touch.
        self.written = self._written()
        aliased = [argument.name for argument in self._arguments if argument.alias_info]
        self.viewed = tuple(name for name in aliased if name not in self.written)
        self.untouched = self._untouched()
        self.is_view = bool(aliased) and not self.written
        self.changes_geometry = torch.Tag.inplace_view in op.tags
        self.is_pointwise = torch.Tag.pointwise in op.tags
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.is_composite = _dispatch_has_kernel(
            op.name()
        ) and _dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)

    def _written(self) -> tuple[str, ...]:
        if self.namespace == "c10d":  # These schemas mark no writes.
            return tuple(n for n in self._names if self.name != "send" and "input" not in n)
        written = {a.name for a in self._arguments if a.alias_info and a.alias_info.is_write}
        # Most schemas of batch and instance norm omit that training updates the statistics.
        if self.namespace == "aten" and not any(word in self.name for word in _KEEP_STATISTICS):
            written |= {"running_mean", "running_var"}
        return tuple(name for name in self._names if name in written)

    def _untouched(self) -> Sequence[str]:
        if self.namespace != "aten":
            return self._names[:1] if self.namespace == "prim" else ()
        name = self.name
        if name.endswith("_like") or name.startswith(("new_", "sym_")) or name in _METADATA:
            return self._names[:1]
        if name == "result_type":
            return self._names
        return ("other",) if name in _TEMPLATED else ()

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that a call gives, by name."""
        return dict(zip(self._names, args, strict=False)) | kwargs

    def tensors_by_use(self, arguments: dict[str, Any]) -> tuple[list[Tensor], ...]:
        """The tensors that a call reads, those that it writes, and those that it only views."""
        reads: list[Tensor] = []
        writes: list[Tensor] = []
        viewed: list[Tensor] = []
        for name, value in arguments.items():
            if name not in self.untouched:
                kind = writes if name in self.written else viewed if name in self.viewed else reads
                kind += leaves(value)
        return reads, writes, viewed

    def whole_storages(self, arguments: dict[str, Any]) -> list[Tensor]:
        """The tensors of which a call may touch any of the storage."""
        if self.namespace == "aten" and self.name in _BEYOND:
            return leaves(arguments)
        if not self._outs:
            return []
        with no_torch_function():  # An empty `out` is resized.
            outs = leaves([arguments.get(name) for name in self._outs])
            return [out for out in outs if out.numel() == 0]

    def argument(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The value of the argument of this name in a call, or None if there is none."""
        for i, argument in enumerate(self._arguments):
            if argument.name == name:
                return args[i] if i < len(args) else kwargs.get(name, argument.default_value)
        return None

    def with_argument(
        self, name: str, value: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The same call with this argument changed, and defaults written out up to it."""
        names = [argument.name for argument in self._arguments if not argument.kwarg_only]
        if name not in names:
            return args, {**kwargs, name: value}
        given = names[: max(len(args), names.index(name) + 1)]
        return [value if n == name else self.argument(n, args, kwargs) for n in given], kwargs

    def expand(self, *args: Any, **kwargs: Any) -> Any:
        """Runs a composite's own kernel. `decompose` would prefer one written for tracing."""
        return self.op._op_dk(_COMPOSITE, *args, **kwargs)

    def as_returned(self, results: list[Any]) -> Any:
        """`results` in the form in which this operator returns them."""
        returns = self.op._schema.returns
        if len(returns) > 1:
            return tuple(results)
        return results if isinstance(returns[0].type, torch.ListType) else results[0]

    @property
    def decomposition(self) -> Callable[..., Any] | None:
        """torch's own definition of this operator in terms of others."""
        return decomposition_table.get(self.op)


describe = cache(Operator)


def operators_named(func: Any) -> list[Operator]:
    """The operators that a torch function is, or shares its name with."""
    if isinstance(func, OpOverload):
        return [describe(func)]
    if not isinstance(func, OpOverloadPacket):
        func = getattr(torch.ops.aten, getattr(func, "__name__", "?"), None)
    if not isinstance(func, OpOverloadPacket):
        return []
    overloads = [getattr(func, name) for name in func.overloads()]
    # The rest exist only in TorchScript.
    return [describe(op) for op in overloads if _dispatch_has_kernel(op.name())]


@contextmanager
def honouring_conjugates() -> Iterator[None]:
    """Inside a dispatch mode's handler, torch ignores lazy conjugation and negation."""
    with (
        _SetExcludeDispatchKeyGuard(DispatchKey.Conjugate, False),
        _SetExcludeDispatchKeyGuard(DispatchKey.Negative, False),
    ):
        yield
