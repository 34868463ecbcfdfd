"""Looking at the stack."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._callsite import Site, where
from modestack._dispatch.descend import Descent
from modestack._dispatch.device_mode import WATCHED
from modestack._dispatch.handlers import handler_for
from modestack._dispatch.mode_group import ungrouped
from modestack._functions.variants import seen_as
from modestack._records import ModeRecord
from modestack._scopes.matching import matches, require_selectors
from modestack._scopes.mode import Mode
from modestack._stack.enter_exit import check_invariants
from modestack._stack.state import MaskedDeviceContext, PinnedDevice
from modestack._stack.sync import read, sweep
from modestack._tables import as_table
from modestack._torch.dynamo import break_graph, is_dynamo_compiling, skip_frame
from modestack._torch.function_modes import DeviceContext

_M = TypeVar("_M", bound=TorchFunctionMode)


@dataclass(frozen=True, eq=False)
class Layer:
    """One mode on the stack. `opened_at` is "file:line", or None if other code pushed it."""

    mode: TorchFunctionMode
    opened_at: str | None

    @override
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layer) and self._identity() == other._identity()

    @override
    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> object:
        # The pinned DeviceContext is rebuilt whenever the device changes, and when it changes back.
        which = self.mode.device if isinstance(self.mode, PinnedDevice) else id(self.mode)
        return which, self.opened_at


class _Layers(tuple[Layer, ...]):
    __slots__ = ()

    @override
    def __repr__(self) -> str:
        if not self:
            return "(no layers)"
        rows = [("#", "layer", "opened at")]
        rows += [(str(i), _name(x.mode), x.opened_at or "?") for i, x in enumerate(self)]
        return as_table(rows, numbers=[0])


def _name(mode: TorchFunctionMode) -> str:
    if type(mode) is DeviceContext:
        return f"torch.device({str(mode.device)!r})"
    if type(mode).__repr__ is object.__repr__:
        return type(mode).__name__
    return repr(mode).partition("\n")[0]


@skip_frame
def stack() -> tuple[Layer, ...]:
    """The layers that are on, bottom first, each `Mode` by itself. It prints as a table."""
    if is_dynamo_compiling():
        break_graph()
    sweep()
    sites: defaultdict[int, deque[Site | None]] = defaultdict(deque)
    for record in read().active():
        if isinstance(record, ModeRecord):
            sites[id(record.mode)].append(record.site)
    layers = []
    for entry in ungrouped():
        mode = entry.scope if isinstance(entry, MaskedDeviceContext) else entry
        site = sites[id(mode)].popleft() if sites[id(mode)] else None
        site = mode.site if isinstance(mode, PinnedDevice) else site
        if not isinstance(mode, Descent) and (
            not isinstance(entry, MaskedDeviceContext) or entry.applies
        ):
            layers.append(Layer(mode, where(site)))
    return _Layers(layers)


@skip_frame
def find(kind: type[_M]) -> _M | None:
    """The innermost mode of this class that is on, or None.

    A handler finds only the layers below it.
    """
    selectors = require_selectors((kind,))
    for mode in reversed(ungrouped()):
        if matches(mode, selectors):
            return mode  # type: ignore[return-value]
    return None


@skip_frame
def explain(func: Callable[..., Any]) -> tuple[Layer, ...]:
    """The layers that a call of `func` would pass through, in that order: the top one first.

    There is no telling what other people's modes do, so they are always listed.
    """
    arriving = seen_as(func)

    def involved(mode: TorchFunctionMode) -> bool:
        if isinstance(mode, Mode):
            return any(handler_for(mode, variant) for variant in arriving)
        return not isinstance(mode, DeviceContext) or any(f in WATCHED for f in arriving)

    return _Layers(layer for layer in reversed(stack()) if involved(layer.mode))


@skip_frame
def check() -> None:
    """Raises `StackError` if the pinned `DeviceContext` is missing, doubled or not in slot 0.

    It changes nothing.
    """
    if is_dynamo_compiling():
        break_graph()
    check_invariants()
