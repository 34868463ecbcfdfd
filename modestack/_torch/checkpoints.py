"""Whether the running code is the forward of torch's own checkpoint."""

import sys
from types import FrameType

from modestack._torch.patch_points import CheckpointFrame

_MODULE = "torch.utils.checkpoint"


def uncarried_checkpoint() -> FrameType | None:
    """The frame of the innermost checkpoint, if its recompute will have no modes on."""
    if hasattr(CheckpointFrame.__init__, "__wrapped__"):  # `install()` has seen to all of them.
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "checkpoint" and frame.f_globals.get("__name__") == _MODULE:
            return None if hasattr(frame.f_locals["function"], "_modestack_carried") else frame
        frame = frame.f_back
    return None
