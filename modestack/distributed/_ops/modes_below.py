"""Which of the user's modes lie below `on_mesh`, worked out once for each stack."""

import operator
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

import modestack as ms
from modestack._torch.function_modes import DeviceContext, depth, entries, entry_at
from modestack.distributed._async.auto_wait import AutoWait


class ModesBelow:
    """For use in a handler, where the stack holds only the layers below.

    Only the answer "none" is remembered. A scope can end and leave its entry on the stack for a
    while, but no mode can be turned on without a change of entries.
    """

    def __init__(self, own: type) -> None:
        # Layers that may see our work on the parts. `auto_wait` even has to.
        self.neutral = own, AutoWait, DeviceContext, ms.device
        # A stack, and the functions that pass its modes by. None among them stands for all.
        self._known: tuple[list[TorchFunctionMode], set[object]] = [], set()

    def lowest(self) -> TorchFunctionMode | None:
        if self._only_the_device() or None in (passing := self._passing()):
            return None
        others = (layer.mode for layer in ms.stack() if not isinstance(layer.mode, self.neutral))
        if (found := next(others, None)) is None:
            passing.add(None)
        return found

    def take(self, func: Callable[..., Any]) -> bool:
        if self._only_the_device() or None in (passing := self._passing()) or func in passing:
            return False
        if self.lowest() is None:
            return False
        try:
            taken = not all(isinstance(layer.mode, self.neutral) for layer in ms.explain(func))
        except TypeError:  # `explain` does not know the function, but a fallback would take it.
            return True
        if not taken:
            passing.add(func)
        return taken

    @staticmethod
    def _only_the_device() -> bool:
        return depth() == 1 and isinstance(entry_at(0), DeviceContext)

    def _passing(self) -> set[object]:
        known, now = self._known, entries()
        if len(known[0]) != len(now) or not all(map(operator.is_, known[0], now)):
            known = self._known = now, set()
        return known[1]
