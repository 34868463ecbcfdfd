"""Operators as the dispatcher sees them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from modestack._torch import private_names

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


class Operator:
    """What an operator's schema and tags say about it. Get one from `describe`."""

    def __init__(self, op: OpOverload) -> None:
        self.op = op
        self.namespace = op.namespace
        self.name = op.overloadpacket.__name__
        self._arguments = op._schema.arguments
        aliased = [a for a in self._arguments if a.alias_info is not None]
        self.written = tuple(a.name for a in aliased if a.alias_info and a.alias_info.is_write)
        if "batch_norm" in self.name and "backward" not in self.name:  # their schemas omit these
            self.written += ("running_mean", "running_var")
        self.has_out = any(a.is_out for a in self._arguments)
        self.is_view = bool(aliased) and not self.written
        self.changes_geometry = torch.Tag.inplace_view in op.tags
        self.is_pointwise = torch.Tag.pointwise in op.tags
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self.is_composite = _dispatch_has_kernel(
            op.name()
        ) and _dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)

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
