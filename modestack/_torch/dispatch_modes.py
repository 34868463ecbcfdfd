"""The dispatcher's stack of modes, which lies below the function modes and is not carried."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from modestack._torch import private_names

with private_names():
    from torch._C import _len_torch_dispatch_stack as dispatch_depth
    from torch._C import _pop_torch_dispatch_stack, _push_on_torch_dispatch_stack
    from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
    from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

__all__ = ["TorchDispatchMode", "dispatch_depth", "without_dispatch_modes"]


class EagerDispatchMode(TorchDispatchMode):
    """Torch's way to keep Dynamo out of a handler imports Dynamo, for a second. Use `@eager`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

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
