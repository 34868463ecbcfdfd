"""Where the code of torch and torchvision counts on a tensor being on the host."""

import functools
import multiprocessing
import multiprocessing.util
import sys
from collections.abc import Callable
from multiprocessing.context import SpawnProcess
from types import FrameType
from typing import Any

from modestack._torch import private_names

with private_names():
    from torch import _pack_padded_sequence as pack_padded_sequence
    from torch import _sample_dirichlet, _standard_gamma
    from torch.utils.data._utils.worker import _worker_loop

__all__ = [
    "PRIVATE_SAMPLERS",
    "at_worker_start",
    "called_by_cpu_only_module",
    "pack_padded_sequence",
]

PRIVATE_SAMPLERS = (_sample_dirichlet, _standard_gamma)

# In these modules, a factory that names no device means the host: an optimizer's step counts, a
# checkpoint's staging buffers, a loaded tensor, a constant for parameters that may be on the cpu,
# or the range that a transform keeps and later reads in a forked worker.
# The arguments of such a call look like anyone's, so only its caller gives it away.
_CPU_ONLY_MODULES = (
    "torch._utils",
    "torch.distributed._state_dict_utils",
    "torch.distributed.checkpoint.",
    "torch.distributed.optim.",
    "torch.distributions.generalized_pareto",
    "torch.distributions.multinomial",
    "torch.distributions.wishart",
    "torch.multiprocessing.",
    "torch.optim.",
    "torch.serialization",
    "torchvision.datasets.",
    "torchvision.transforms.",
)


def called_by_cpu_only_module() -> bool:
    """Whether the call that has reached the present rule was made in one of those modules."""
    frame: FrameType | None = sys._getframe(2)
    proceeding = False  # a handler of ours lies between its `proceed` and its mode
    while frame is not None:
        # A gate calls `factory_keywords` where torch would call the device's mode.
        if frame.f_code.co_name in ("__torch_function__", "factory_keywords"):
            proceeding = False
        elif (role := _role(frame.f_globals.get("__name__"))) == "ours":
            proceeding = True
        elif not proceeding:
            return role == "cpu only"
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _role(module: str | None) -> str | None:
    if str(module).startswith("modestack._"):
        return "ours"
    return "cpu only" if str(module).startswith(_CPU_ONLY_MODULES) else None


def at_worker_start(callback: Callable[[], None]) -> None:
    """Has each DataLoader worker call `callback` before it does anything else."""

    def after_fork(callback: Callable[[], None]) -> None:
        if getattr(multiprocessing.current_process(), "_target", None) is _worker_loop:
            callback()

    multiprocessing.util.register_after_fork(callback, after_fork)
    if not getattr(multiprocessing.current_process(), "_inheriting", False):
        return
    # A spawned child runs the top of the script again before it learns what it is for, and then
    # skips the hooks above by way of an empty method. Replace that method, for one call.
    process_class: Any = SpawnProcess
    original = vars(process_class)["_after_fork"]

    def after_spawn() -> None:
        process_class._after_fork = original
        original()
        after_fork(callback)

    process_class._after_fork = staticmethod(after_spawn)
