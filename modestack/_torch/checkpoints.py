"""Whether the running code is the forward of torch's own checkpoint."""

import sys
from types import FrameType

from modestack._torch import private_names

with private_names():
    from torch._C._autograd import _top_saved_tensors_default_hooks

_MODULE = "torch.utils.checkpoint"

all_are_carried = False
"""`install()` sets it. `attach` patches the same places in torch, but for its own modes alone."""


def uncarried_checkpoint() -> FrameType | None:
    """The frame of the innermost checkpoint whose recompute will lack the modes that are on."""
    if all_are_carried:
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_checkpoint(frame) and not hasattr(frame.f_locals["function"], "_modestack_carried"):
            return frame
        frame = frame.f_back
    return None


def uncarried_composable_checkpoint() -> object:
    """What stands for such a checkpoint that module hooks have started, and that has no frame."""
    hooks = None if all_are_carried else _top_saved_tensors_default_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != _MODULE:
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_checkpoint(frame):
        frame = frame.f_back
    return hooks[0] if frame is None else None


def _is_checkpoint(frame: FrameType) -> bool:
    return frame.f_code.co_name == "checkpoint" and frame.f_globals.get("__name__") == _MODULE
