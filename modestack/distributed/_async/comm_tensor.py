"""A tensor that waits for its own collectives."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor
from typing_extensions import override

from modestack._torch.collectives import (
    dispatch_collectives_to,
    is_collective,
    pass_lazy_tensors_to,
    trace_as,
)
from modestack._torch.data_access import follow, wrapper_like
from modestack._torch.disable import no_subclass_function, no_torch_function
from modestack._torch.dispatch_modes import EagerDispatchMode
from modestack._torch.dynamo import skip_frame
from modestack._torch.operators import OpOverload, describe
from modestack._torch.trees import leaves, replaced
from modestack.distributed._async.dependencies import (
    EXPOSERS,
    READERS,
    WRITERS,
    before_function,
    is_view,
    run_operator,
)

_DIRECT = frozenset((*READERS, *WRITERS, *EXPOSERS))
# Torch refuses these to a subclass, or gives them memory that it does not show to a dispatcher.
_UNWRAPPED = frozenset(
    (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__format__, Tensor.__dlpack__)
)


class CommTensor(Tensor):
    """A view of `tensor` whose every use first waits for the collectives that it must.

    Pass it to the collective, and use it or its views afterwards; `tensor` itself is not guarded.
    Other results are plain tensors, and gradients flow to `tensor`. Wrapping a `CommTensor`
    returns that `CommTensor`.
    """

    _plain: Tensor

    @skip_frame
    def __new__(cls, tensor: Tensor) -> Self:
        if isinstance(tensor, cls):
            return tensor
        if not isinstance(tensor, Tensor):
            raise TypeError(f"CommTensor wraps a tensor, not {type(tensor).__name__}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TypeError("CommTensor wraps a dense tensor: use auto_wait() for the others")
        dispatch_collectives_to(CommTensor)
        pass_lazy_tensors_to(CommTensor)
        # As the result of a view operator it shares the tensor's history and version counter.
        with no_torch_function(), torch.set_grad_enabled(True), _Wrapping(cls):
            return torch.ops.aten.alias.default(tensor)  # type: ignore[no-any-return]

    def __init__(self, tensor: Tensor) -> None:
        pass

    @override
    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        before_function(Tensor.__repr__, (self,), {})
        return f"CommTensor({self._outside()!r})"

    @override
    def __reduce_ex__(self, protocol: Any) -> Any:
        before_function(Tensor.__reduce_ex__, (self,), {})
        return type(self), (self._outside(),), self._attributes() or None

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @override
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        before_function(Tensor.untyped_storage, (self,), {})  # All of it is copied.
        twin = memo[id(self)] = type(self)(copy.deepcopy(self._outside(), memo))
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        return twin

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plain"}

    def _outside(self) -> Tensor:
        """The data as a plain tensor that requires grad if this does."""
        return self._plain.detach().requires_grad_(self.requires_grad)

    @classmethod
    def _around(cls, plain: Tensor) -> Self:
        with no_torch_function():
            wrapper = wrapper_like(cls, plain)
        wrapper._plain = plain
        trace_as(wrapper, plain)
        return wrapper

    @classmethod
    @override
    @skip_frame
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DIRECT:
            before_function(func, args, kwargs)
        if func in _UNWRAPPED:
            return func(args[0]._outside(), *args[1:], **kwargs)
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            target, source = args[0], _unwrap(args[1])
            if isinstance(target, CommTensor):
                target._plain = source.detach()
            args = (target, source)
        with no_subclass_function():
            return func(*args, **kwargs)

    @classmethod
    @override
    @skip_frame
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = run_operator(func, _unwrap(args), _unwrap(kwargs))
        op = describe(func) if isinstance(func, OpOverload) else None
        if op is None or not (op.written or op.viewed):
            return result
        arguments = op.named(args, kwargs)
        written: list[CommTensor]
        viewed: list[CommTensor]
        written, viewed = (
            leaves([arguments.get(name) for name in names], cls)
            for names in (op.written, op.viewed)
        )
        for wrapper in () if is_collective(func) else written:
            follow(wrapper, wrapper._plain)  # It may have been resized.

        def wrap(plain: Tensor) -> Tensor:
            for wrapper in written:
                if wrapper._plain is plain:
                    return wrapper
            for wrapper in viewed:
                if wrapper._plain is plain:
                    return wrapper
                if is_view(plain, wrapper._plain):
                    return cls._around(plain)
            return plain

        return replaced(result, wrap)


class _Wrapping(EagerDispatchMode):
    """Wraps the result of `alias` below autograd, which then takes the wrapper for the view."""

    def __init__(self, kind: type[CommTensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kind = kind

    @override
    @skip_frame
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self.kind._around(result) if func is torch.ops.aten.alias.default else result


def _plain(tensor: CommTensor) -> Tensor:
    trace_as(tensor._plain, tensor)  # It may be an input of the trace.
    return tensor._plain


def _unwrap(value: Any) -> Any:
    return replaced(value, _plain, CommTensor)
