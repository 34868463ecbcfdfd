"""Attached modes in a checkpoint's recompute.

A module turns its attached mode on by itself, so such a mode need not be on when a checkpoint
starts. Each attachment is therefore asked then what its modules are to turn on in the recompute.
"""

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol

from torch.overrides import TorchFunctionMode

from modestack._torch import dynamo_attached
from modestack._torch.dynamo import is_dynamo_compiling
from modestack._torch.function_modes import in_backward
from modestack._torch.modules import is_recomputed


class Attached(Protocol):
    """What a checkpoint needs of the object that `attach` returns."""

    _mode: TorchFunctionMode
    _removed: bool

    def _mode_to_turn_on(self) -> TorchFunctionMode | None: ...
    def _kept_in_modules(self) -> AbstractContextManager[None]: ...


Answers = dict[Attached, TorchFunctionMode | None]

registered: weakref.WeakValueDictionary[int, Attached] = weakref.WeakValueDictionary()
"""The attachments that some module has, by id."""

_recompute = threading.local()


def attachments() -> list[Attached]:
    # Unlike a loop over the table, this is safe while another thread attaches a mode.
    return [found for reference in registered.valuerefs() if (found := reference()) is not None]


dynamo_attached.attached_modes = lambda: [attachment._mode for attachment in attachments()]


def _present_mode(attachment: Attached) -> TorchFunctionMode | None:
    return None if attachment._removed else attachment._mode


def mode_of(attachment: Attached) -> TorchFunctionMode | None:
    """The attachment's mode, or in a recompute what takes its place. Dynamo can trace this."""
    for other, mode in getattr(_recompute, "changed", ()):
        if other is attachment:
            return mode  # type: ignore[no-any-return]
    if not is_dynamo_compiling() and in_backward() and _in_uncarried_recompute():
        return None
    return _present_mode(attachment)


def _in_uncarried_recompute() -> bool:
    """We carry every checkpoint that starts while a mode is attached, so this one had none."""
    return not hasattr(_recompute, "is_carried") and is_recomputed(sys._getframe(1))


@contextmanager
def recomputing(answers: Answers) -> Iterator[None]:
    """Makes modules behave as in the forward, whatever has been attached or removed since."""
    modes = dict.fromkeys(attachments()) | answers
    changed = tuple((key, mode) for key, mode in modes.items() if mode is not _present_mode(key))
    variables = vars(_recompute)
    outer = variables.copy()
    try:
        variables.clear()
        variables["is_carried"] = True
        if changed:  # Otherwise a compiled module finds what it was compiled for in the forward.
            variables["changed"] = changed
        with ExitStack() as undo:
            for attachment in answers:
                undo.enter_context(attachment._kept_in_modules())
            yield
    finally:
        variables.clear()
        variables.update(outer)
