"""A block in which asynchronous collectives cannot be read too early."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override

import modestack as ms
from modestack._torch.collectives import pass_lazy_tensors_to
from modestack._torch.dispatch_modes import (
    EagerDispatchMode,
    remove_dispatch_mode,
)
from modestack._torch.dynamo import skip_frame
from modestack._torch.function_bodies import body
from modestack._torch.function_modes import DeviceContext
from modestack._torch.trees import leaves
from modestack.distributed._async.dependencies import (
    EXPOSERS,
    READERS,
    WRITERS,
    before_function,
    run_operator,
)
from modestack.distributed._async.draining import wait_briefly, wait_for_all
from modestack.distributed._async.pending import Owner


def auto_wait() -> AbstractContextManager[None]:
    """Inside the block, each use of a tensor's data first waits for the collectives that it must.

    A read waits for a collective that is writing that memory, and a write for one that is reading
    or writing it. Leaving the block waits for the rest of those that were started in it; an
    exception waits a second at most. Blocks nest, and other threads do not see them.
    """
    return _Block()


class AutoWait(ms.Mode):
    """The part of `auto_wait` that sees data being used without an operator."""

    @override
    def cache_key(self) -> Hashable:
        return ()

    @ms.handles(*READERS, *WRITERS, *EXPOSERS)
    def use_data(self, call: ms.Call) -> Any:
        before_function(call.func, call.args, call.kwargs)
        return call.proceed()

    @ms.handles(Tensor.backward, torch.autograd.backward, torch.autograd.grad)
    def backward(self, call: ms.Call) -> Any:
        """Stays on for hooks, unless that would hide the call from another mode or a subclass."""
        run = body(call.func)
        plain = all(type(t) in (Tensor, torch.nn.Parameter) for t in leaves(call.args))
        lowest = all(isinstance(layer.mode, DeviceContext) for layer in ms.stack())
        if run is None or not (plain and lowest):
            return call.proceed()
        with self:
            return run(*call.args, **call.kwargs)


class _Operators(EagerDispatchMode):
    """The part that sees operators. Only a dispatch mode sees backward, and every collective."""

    recompute_scope = staticmethod(auto_wait)

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.started: Owner = {}
        pass_lazy_tensors_to(_Operators)

    @override
    @skip_frame
    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return run_operator(func, args, kwargs or {}, self.started)

    @override
    def __exit__(self, *exception: Any) -> None:
        remove_dispatch_mode(self, partial(super().__exit__, *exception))


class _Block(AbstractContextManager[None]):
    """Released pickles name this class, and its one attribute."""

    def __init__(self) -> None:
        self._open: list[tuple[ExitStack, Owner]] = []

    @override
    def __repr__(self) -> str:
        return "auto_wait()"

    @override
    def __enter__(self) -> None:
        with ExitStack() as scopes:
            # Lowest, so that it also sees what other modes' handlers read.
            scopes.enter_context(ms.use(AutoWait(), below=TorchFunctionMode))
            operators = scopes.enter_context(_Operators())
            self._open.append((scopes.pop_all(), operators.started))

    @override
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._open:
            raise ms.StackError("this auto_wait() block was left without having been entered")
        scopes, started = self._open.pop()
        try:
            if error is None:
                wait_for_all(list(started))
            elif not isinstance(error, KeyboardInterrupt | SystemExit):
                wait_briefly(list(started), error)
        finally:
            scopes.__exit__(kind, error, traceback)
