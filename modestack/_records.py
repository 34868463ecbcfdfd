"""What modestack knows about each thing that is on: its kind, its owner, where it was opened."""

import weakref
from collections.abc import Callable
from typing import Any, Final, Literal

from torch.overrides import TorchFunctionMode

from modestack._callsite import Site

Kind = Literal["default", "device", "fused", "foreign", "suspension", "restore", "loan"]

NOTHING: Final[frozenset[Any]] = frozenset()


class Record:
    """One setting or layer. It never changes once written, so threads and tasks may share it.

    | kind       | value                    | on torch's stack                     |
    |------------|--------------------------|--------------------------------------|
    | default    | a device                 | in the pin                           |
    | device     | a device                 | in the pin                           |
    | fused      | a `Mode`                 | in one entry with its neighbours     |
    | foreign    | any `TorchFunctionMode`  | as itself                            |
    | suspension | a test of modes, or None | no; hides earlier records that match |
    | restore    | None                     | no; hides all earlier records        |
    | loan       | what one `use` added     | no                                   |
    """

    __slots__ = ("__weakref__", "away", "enabled", "inside", "kind", "owner", "site", "value")

    def __init__(
        self,
        kind: Kind,
        value: Any,
        owner: object = None,
        site: Site | None = None,
        inside: tuple["Record", ...] = (),
        away: frozenset["Record"] = NOTHING,
        enabled: bool = False,
    ) -> None:
        self.kind = kind
        self.value = value
        self.owner = owner  # the scope or handle that will remove it
        self.site = site
        self.inside = inside  # the suspensions that were open already, which do not hide it
        self.away = away  # the records that were missing already, which its exit does not miss
        self.enabled = enabled

    @property
    def lasts(self) -> bool:
        """Whether it belongs to the thread, not to a task, a generator or a `restore`."""
        if self.kind != "default" and not self.enabled:
            return False
        return all(outer.kind != "restore" for outer in self.inside)

    @property
    def is_pinned(self) -> bool:
        return self.kind == "device" or self.kind == "default"

    @property
    def is_layer(self) -> bool:
        return self.kind == "fused" or self.kind == "foreign"

    def hides(self, earlier: "Record") -> bool:
        if self in earlier.inside or not (earlier.is_pinned or earlier.is_layer):
            return False
        matches: Callable[[Record], bool] | None = self.value
        return matches is None or matches(earlier)


class ExternalMode(Record):
    """A mode that other code pushed.

    That code also pops it, without telling us, so the record must not keep it alive.
    """

    __slots__ = ("_mode",)

    def __init__(self, mode: TorchFunctionMode, inside: tuple[Record, ...]) -> None:
        super().__init__("foreign", mode, inside=inside)

    @property
    def value(self) -> TorchFunctionMode | None:
        return self._mode()

    @value.setter
    def value(self, mode: Any) -> None:
        self._mode = weakref.ref(mode)
