"""What the caller of a collective gets in place of torch's `Work`."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from modestack._torch.collectives import PythonWork, source_rank
from modestack.distributed._async.pending import Collective


class Handle(PythonWork):
    """It may be dropped, or waited for any number of times."""

    def __init__(
        self, collective: Collective, work: dist.Work, outputs: list[Tensor] | None = None
    ) -> None:
        """`outputs` are the caller's tensors, if torch's `Work` knows only contiguous copies."""
        super().__init__()
        self.collective = collective
        self._work: Any = work
        self._outputs = outputs
        collective.handle = self

    @override
    def release(self) -> None:
        self._work = self._outputs = None

    @override
    def wait(self, timeout: timedelta | None = None) -> bool:
        collective = self.collective
        if timeout and collective.uses_streams and collective.is_waited and self._work is not None:
            self._work.wait(timeout)  # With a timeout, NCCL blocks the host as well.
        collective.wait(timeout)
        return True

    @override
    def is_completed(self) -> bool:
        ended = self.collective.poll()
        # Once waited for, NCCL's work may still be running on the device.
        return ended and (not self.collective.uses_streams or self._work.is_completed())

    @override
    def synchronize(self) -> None:
        self.wait() if self.collective.uses_streams else self._work.synchronize()

    @override
    def result(self) -> list[Tensor]:
        if self._outputs is None:
            return list(self._work.result())
        self.wait()
        return self._outputs

    @override
    def get_future(self) -> Any:
        collective, outputs, future = self.collective, self._outputs, self._work.get_future()
        if not collective.is_waited:
            collective.future = future
        if outputs is None:
            return future

        def copy_back(_: object) -> list[Tensor]:
            collective.wait()
            return outputs

        return future.then(copy_back)

    def _source_rank(self) -> int:
        return source_rank(self._work)

    @override
    def __getattribute__(self, name: str) -> Any:
        # `__getattr__` would not do: the base class has these methods, and knows nothing.
        return getattr(self._work, name) if name in _FORWARDED else super().__getattribute__(name)


_FORWARDED = {
    name
    for name in vars(dist.Work).keys() - vars(Handle).keys() - {"boxed", "unbox"}
    if not name.startswith(("__", "_pybind"))
}
