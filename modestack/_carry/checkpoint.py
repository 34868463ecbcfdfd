"""Activation checkpointing that recomputes under the forward's stack."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

import torch.utils.checkpoint

from modestack._carry import attached
from modestack._carry.for_recompute import Replacements
from modestack._carry.snapshot import Restore, frozen
from modestack._records import Marker, StackRecord
from modestack._running import Origin
from modestack._stack.enter_exit import leave, open_scope
from modestack._stack.sync import read
from modestack._torch.dispatch_modes import (
    TorchDispatchMode,
    dispatch_modes,
    dispatch_modes_again,
    recompute_scopes,
    users_dispatch_modes,
)
from modestack._torch.dynamo import is_dynamo_compiling, skip_own_frame
from modestack._torch.function_modes import call_under, entries, replace

_T = TypeVar("_T")
_Context = AbstractContextManager[Any]


@skip_own_frame
def checkpoint(
    function: Callable[..., _T], /, *args: Any, use_reentrant: bool = False, **kwargs: Any
) -> _T:
    """`torch.utils.checkpoint.checkpoint`, with the recompute under the stack that is on now.

    Torch recomputes with no modes, which gives wrong gradients if one of them changes results.
    Here a `TorchDispatchMode` is on again too.
    """
    if is_dynamo_compiling():
        carried = _traced(function)
    else:
        recompute = Recompute(users_dispatch_modes())
        carried = recompute.carry(function, after_forward=True)
        if "context_fn" in kwargs and not use_reentrant:
            contexts = kwargs["context_fn"]
            kwargs["context_fn"] = lambda: recompute.watch_second(*contexts())
    result: _T = torch.utils.checkpoint.checkpoint(
        carried, *args, use_reentrant=use_reentrant, **kwargs
    )
    return result


class Recompute:
    """The stack for a recompute: the present one, and on top what `context_fn` opens for it.

    With `attached_only`, it is the stack that the recompute finds, and on top the attached modes.
    """

    def __init__(
        self, modes: Sequence[TorchDispatchMode] = (), attached_only: bool = False
    ) -> None:
        active = frozen(read().active())
        replacements = Replacements(active)
        attachments = attached.attachments()
        if attached_only:
            ids = {id(attachment._mode) for attachment in attachments}
            active = tuple(r for r in active if r.names or id(getattr(r, "mode", None)) in ids)
        self._attached_only = attached_only
        self._forward = replacements.in_records(active)
        self._attached = {a: replacements.of(a._mode_to_turn_on()) for a in attachments}
        self._origin = Origin()
        self._opened: tuple[StackRecord, ...] = ()
        self._dispatch_modes = modes
        self._dispatch_opened: list[TorchDispatchMode] = []
        self._scopes = recompute_scopes() if active or not attached_only else []

    def carry(self, function: Callable[..., _T], after_forward: bool) -> Callable[..., _T]:
        """`function` under that stack. With `after_forward`, the first call is left as it is."""

        @skip_own_frame
        def carried(*args: Any, **kwargs: Any) -> _T:
            nonlocal after_forward
            if after_forward:
                after_forward = False
                return function(*args, **kwargs)
            with self._stack(), attached.recomputing(self._attached), ExitStack() as scopes:
                if self._dispatch_modes:
                    scopes.enter_context(
                        dispatch_modes_again(self._dispatch_modes, self._dispatch_opened)
                    )
                for scope in self._scopes:
                    scopes.enter_context(scope())
                return self._origin.bind(function)(*args, **kwargs)

        carried._modestack_carried = True  # type: ignore[attr-defined]
        return carried

    def _stack(self) -> _Context:
        if not self._attached_only:
            return Restore(self._forward + self._opened)
        if not self._forward:
            return nullcontext()
        # Reading a saved tensor starts a recompute too, and the forward's modes may still be on.
        return Restore(frozen(r for r in read().active() if not r.names) + self._forward)

    def watch(self, context: _Context) -> _Context:
        # Torch looks at what selective checkpointing gives it, and those open no function mode.
        if isinstance(context, TorchDispatchMode):
            self._dispatch_opened = [context]
            return context
        return _Watched(context, self)

    def watch_second(self, forward: _Context, recompute: _Context) -> tuple[_Context, _Context]:
        return forward, self.watch(recompute)


def is_carried(function: Callable[..., Any]) -> bool:
    """Whether `function` comes from `checkpoint` above, which has seen to its recompute."""
    return hasattr(function, "_modestack_carried")


class _Watched:
    def __init__(self, context: _Context, recompute: Recompute) -> None:
        self._context = context
        self._recompute = recompute

    def __enter__(self) -> None:
        # The marker keeps the records of other code's modes the same from one read to the next.
        open_scope((Marker(self, None),))
        try:
            before, dispatch_before = set(read().records), set(map(id, dispatch_modes()))
            self._context.__enter__()
            self._recompute._opened = frozen(r for r in read().active() if r not in before)
            opened = [mode for mode in dispatch_modes() if id(mode) not in dispatch_before]
            self._recompute._dispatch_opened = opened
        finally:
            leave(self, None)

    def __exit__(self, *exception: Any) -> bool | None:
        return self._context.__exit__(*exception)


def _traced(function: Callable[..., _T]) -> Callable[..., _T]:
    """Dynamo traces the body once, for forward and recompute alike, after popping every mode."""
    stack = entries()
    replace(stack)  # the body may change the stack only if this frame already has

    def carried(*args: Any, **kwargs: Any) -> _T:
        return call_under(stack, function, *args, **kwargs)

    return carried
