"""Asking modes, as a checkpoint starts, what is to be on in their place when it is recomputed."""

from collections.abc import Sequence

from torch.overrides import TorchFunctionMode

from modestack._carry.snapshot import Restore
from modestack._records import DeviceRecord, ModeRecord, StackRecord, StandaloneMode


class Replacements:
    """The answers for one checkpoint. A mode that is on twice is asked once."""

    def __init__(self, active: Sequence[StackRecord]) -> None:
        self._devices = tuple(record for record in active if isinstance(record, DeviceRecord))
        self._answers: dict[int, TorchFunctionMode | None] = {}

    def of(self, mode: TorchFunctionMode | None) -> TorchFunctionMode | None:
        ask = getattr(mode, "for_recompute", None)
        if ask is None or hasattr(ask, "_modestack_default"):
            return mode
        if id(mode) not in self._answers:
            # Copying a mode's tensors makes calls, which a mode that counts calls must not see.
            with Restore(self._devices):
                answer = ask()
            if answer is not None and not isinstance(answer, TorchFunctionMode):
                raise TypeError(
                    f"{type(mode).__name__}.for_recompute() returned {answer!r}: return a mode, "
                    "such as self or a copy of it, or None to be off in the recompute"
                )
            self._answers[id(mode)] = answer
        return self._answers[id(mode)]

    def in_records(self, records: Sequence[StackRecord]) -> tuple[StackRecord, ...]:
        replaced: list[StackRecord] = []
        for record in records:
            if not isinstance(record, ModeRecord):
                replaced.append(record)
            elif (mode := self.of(record.mode)) is not None:
                # Only a mode that is dispatched as the old one was can take its place in a group.
                alike = type(mode).__torch_function__ is type(record.mode).__torch_function__
                new = (type(record) if alike else StandaloneMode)(None, record.site, mode)
                new.names, new.enabled = record.names, record.enabled
                replaced.append(new)
        return tuple(replaced)
