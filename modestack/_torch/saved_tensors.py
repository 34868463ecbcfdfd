"""How autograd saves tensors for backward."""

from modestack._torch import private_names

with private_names():
    from torch._C._autograd import (
        _saved_tensors_hooks_get_disabled_error_message,
        _top_saved_tensors_default_hooks,
    )


def saves_without_hooks() -> bool:
    """Whether no `saved_tensors_hooks` are on, and some could be. `torch.func` forbids them."""
    is_allowed = _saved_tensors_hooks_get_disabled_error_message() is None
    return is_allowed and _top_saved_tensors_default_hooks(True) is None
