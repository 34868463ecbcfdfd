"""Telling the user that torch's own checkpoint recomputes outside `on_mesh`."""

import traceback
from collections.abc import Iterable

import torch

from modestack._callsite import warn
from modestack._torch.autograd import in_function_forward
from modestack._torch.checkpoints import uncarried_checkpoint

_ADVICE = (
    "torch.utils.checkpoint recomputes outside on_mesh. Call modestack.install() first, or use "
    "modestack.checkpoint."
)
# It is kept among the frame's variables, since a frame cannot be referred to weakly.
_HAS_BLOCK = "<on_mesh>"


def explain_recompute(error: Exception) -> None:
    """Adds the advice to an error from such a recompute, which speaks only of some operator."""
    modules = (f.f_globals.get("__name__") for f, _ in traceback.walk_tb(error.__traceback__))
    text = error.args[0] if error.args else None
    if isinstance(text, str) and _ADVICE not in text and _is_bare(modules):
        error.args = (f"{_ADVICE} The recompute failed with: {text}", *error.args[1:])


def note_block() -> None:
    """A block that opens inside a checkpoint opens in its recompute too."""
    if (frame := uncarried_checkpoint()) is not None:
        frame.f_locals[_HAS_BLOCK] = True


def warn_of_redraw() -> None:
    """For a random draw. Its recompute would raise no error, and draw other numbers."""
    frame = uncarried_checkpoint() if torch.is_grad_enabled() or in_function_forward() else None
    if frame is not None and _HAS_BLOCK not in frame.f_locals:
        problem = "Random numbers drawn in this checkpoint may differ in its recompute"
        warn(f"{problem}, which gives wrong gradients: {_ADVICE}", UserWarning)


def _is_bare(modules: Iterable[str | None]) -> bool:
    found = set(modules)
    return "torch.utils.checkpoint" in found and "modestack._carry.checkpoint" not in found
