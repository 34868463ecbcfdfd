"""The dispatcher's stack of modes, which lies below the function modes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from typing_extensions import override

from modestack._torch import private_names
from modestack._torch.dynamo import in_own_compile

with private_names():
    from torch._C import _len_torch_dispatch_stack as dispatch_depth
    from torch._C import _pop_torch_dispatch_stack, _push_on_torch_dispatch_stack
    from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
    from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

__all__ = ["TorchDispatchMode", "dispatch_depth", "without_dispatch_modes"]


class EagerDispatchMode(TorchDispatchMode):
    """Torch's way to keep Dynamo out of a handler takes a second to import. Use `skip_frame`."""

    supports_higher_order_operators = True

    @classmethod
    @override
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    @override
    def ignore_compile_internals(cls) -> bool:
        """Dynamo skips every frame under a dispatch mode, but `torch.cond` must compile itself.

        It uses the eager backend for that, so the mode still sees the operator when it runs.
        """
        return in_own_compile()

    def cache_key(self) -> tuple[()]:
        return ()

    @staticmethod
    def recompute_scope() -> AbstractContextManager[None]:
        """What to open around the recompute of a checkpoint that is made under this mode."""
        return nullcontext()


def recompute_scopes() -> list[Callable[[], AbstractContextManager[None]]]:
    return [m.recompute_scope for m in dispatch_modes() if isinstance(m, EagerDispatchMode)]


def dispatch_modes() -> list[TorchDispatchMode]:
    return _get_current_dispatch_mode_stack() if dispatch_depth() else []


def push_dispatch_mode(mode: TorchDispatchMode) -> None:
    """Unlike `with mode`, this sets no process-wide flag, so it needs no matching exit."""
    _push_on_torch_dispatch_stack(mode)


def pop_dispatch_mode() -> TorchDispatchMode:
    return _pop_torch_dispatch_stack(None)  # type: ignore[no-any-return]


def remove_dispatch_mode(
    mode: TorchDispatchMode, pop: Callable[[], object] = pop_dispatch_mode
) -> None:
    """Torch pops only the top mode, so those above `mode` are held aside while `pop` runs."""
    modes = dispatch_modes()
    held = [pop_dispatch_mode() for _ in modes[list(map(id, modes)).index(id(mode)) + 1 :]]
    pop()
    for other in reversed(held):
        push_dispatch_mode(other)


def users_dispatch_modes() -> list[TorchDispatchMode]:
    """The modes that a recompute should have again.

    That leaves out tracers and fake tensors, the cache of an enclosing selective checkpoint, and
    our own modes, which have `recompute_scope`.
    """
    return [
        mode
        for mode in dispatch_modes()
        if not mode.is_infra_mode()
        and not isinstance(mode, EagerDispatchMode)
        and type(mode).__module__ != "torch.utils.checkpoint"
    ]


@contextmanager
def dispatch_modes_again(
    modes: Sequence[TorchDispatchMode], above: Sequence[TorchDispatchMode]
) -> Iterator[None]:
    """Has `modes` on, in their order and beneath `above`.

    None is doubled: a mode of the same class that is on for the backward pass gives way to it.
    """
    found = _movable_modes()
    wanted = [*modes, *above]
    classes = set(map(type, modes))
    others = [m for m in found if type(m) not in classes and not any(m is a for a in above)]
    try:
        _replace_movable([*others, *wanted])
        yield
    finally:
        _replace_movable(found)


def _movable_modes() -> list[TorchDispatchMode]:
    # Torch keeps its infrastructure modes in slots of their own, beneath all others.
    return [mode for mode in dispatch_modes() if not hasattr(mode, "_mode_key")]


def _replace_movable(modes: Sequence[TorchDispatchMode]) -> None:
    for _ in _movable_modes():
        pop_dispatch_mode()
    for mode in modes:
        push_dispatch_mode(mode)
