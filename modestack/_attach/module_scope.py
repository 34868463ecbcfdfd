"""The scope that a chosen module opens for one run."""

from typing import Any

from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._callsite import Site
from modestack._dispatch.mode_group import ModeGroup
from modestack._records import StackRecord
from modestack._running import Names
from modestack._scopes.use import turn_off, turn_on
from modestack._stack.enter_exit import open_scope
from modestack._stack.state import State
from modestack._stack.sync import read
from modestack._torch.dynamo import skip_frame


class ModuleScope:
    """`use(mode)`, with the names of the model's modules.

    A new group has to look up each function that it meets, and in one run of a module it meets
    most of them only once. So a group of `mode` alone is kept in `spare_groups` for the next run.
    """

    def __init__(
        self, mode: TorchFunctionMode, site: Site, names: Names, spare_groups: list[ModeGroup]
    ) -> None:
        self._mode = mode
        self._site = site
        self._names = names
        self._spare_groups = spare_groups
        self._group: ModeGroup | None = None

    @override
    def __repr__(self) -> str:
        return f"modestack.attach({type(self._mode).__name__})"

    def _place(self, state: State, records: tuple[StackRecord, ...]) -> State:
        for record in records:
            record.names = self._names
        state = state.with_opened(records)
        if state.stack and type(top := state.stack[-1]) is ModeGroup and top.records == records:
            state.stack[-1] = self._group = self._group or top
        return state

    @skip_frame
    def __enter__(self) -> None:
        try:
            self._group = self._spare_groups.pop()  # Threads share the list, so do not look first.
        except IndexError:
            self._group = None
        if self._group is None:
            turn_on(self, (self._mode,), self._site, self._place)
        else:
            (record,) = self._group.records
            record.owner, record.closed = self, False
            open_scope((record,), self._place)

    @skip_frame
    def __exit__(self, *exception: Any) -> bool:
        swallowed = turn_off(self, exception)
        # After an exception, torch may still be holding the group, which must then stay closed.
        if self._group is not None and exception[0] is None:
            (record,) = self._group.records
            record.owner = record.names = None
            self._spare_groups.append(self._group)
        return swallowed

    @skip_frame
    def close_if_open(self, error: BaseException) -> None:
        if read().scope_of(self):
            turn_off(self, (type(error), error, error.__traceback__))
