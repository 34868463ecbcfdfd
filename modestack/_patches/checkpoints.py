"""Makes torch's own checkpoint recompute under the forward's modes.

After `install()` it carries them all. Until then it carries those that `attach` has turned on, and
is left alone unless some mode is attached.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import CheckpointFunction

from modestack._carry import attached
from modestack._carry.checkpoint import Recompute, is_carried
from modestack._torch import checkpoints
from modestack._torch.dynamo import called_by_graph
from modestack._torch.patch_points import CheckpointFrame, rewrap_recomputed

_lock = threading.Lock()
_originals: dict[tuple[type, str], Any] = {}


def _recompute_for(function: Callable[..., Any]) -> Recompute | None:
    if is_carried(function) or not (checkpoints.all_are_carried or attached.attachments()):
        return None
    return Recompute(attached_only=not checkpoints.all_are_carried)


def _reentrant_forward(original: Any) -> Any:
    forward = original.__func__

    @functools.wraps(forward)
    def replacement(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        if (recompute := _recompute_for(function)) is not None:
            function = recompute.carry(function, after_forward=True)
        return forward(ctx, function, *args)

    return staticmethod(replacement)


def _checkpoint_frame(original: Any) -> Any:
    @functools.wraps(original)
    def replacement(self: Any, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        recompute = None

        def carry(function: Callable[..., Any]) -> Callable[..., Any]:
            nonlocal recompute
            recompute = _recompute_for(function)
            return recompute.carry(function, after_forward=False) if recompute else function

        if not called_by_graph(sys._getframe(1)):  # A graph has the modes' work in it already.
            rewrap_recomputed(recompute_fn, carry, lambda c: recompute.watch(c) if recompute else c)
        original(self, recompute_fn, *args, **kwargs)

    return replacement


_PATCHES = {
    (CheckpointFunction, "forward"): _reentrant_forward,
    (CheckpointFrame, "__init__"): _checkpoint_frame,
}


def update(installed: bool | None = None) -> None:
    """Patches torch, or puts it back, as `install()` and the attached modes now need."""
    with _lock:
        if installed is not None:
            checkpoints.all_are_carried = installed
        wanted = checkpoints.all_are_carried or attached.attachments()
        for (owner, name), replace in _PATCHES.items():
            if wanted and (owner, name) not in _originals:
                _originals[owner, name] = vars(owner)[name]
                setattr(owner, name, replace(_originals[owner, name]))
            elif not wanted and (owner, name) in _originals:
                setattr(owner, name, _originals.pop((owner, name)))
