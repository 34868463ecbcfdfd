"""What the autograd engine needs before it can run on a backend written in Python.

As on CUDA, the engine runs the nodes of a sim tensor on a device thread, and those of a cpu tensor
on the caller's. C++ counts one device for any Python backend, so only `sim:0` has such a thread.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from typing_extensions import override

from modestack._torch import private_names, tls
from modestack._torch.autograd import devices_of, nodes_behind
from modestack._torch.dynamo import skip_frame
from modestack._torch.sim import memory, runtime

with private_names():
    from torch._C import DisableTorchFunction
    from torch._C._acc import DeviceGuard
    from torch._C._autograd import DeviceType

# Names a list of exceptions in torch's thread-local state. Autograd copies that state to the device
# thread, so each exception goes back to its own caller when several threads are in backward.
_ERRORS = "modestack.sim.errors"


class Guard(DeviceGuard):
    """C++ calls this from destructors, where an error ends the process.

    When a hook raises in backward, they run with its exception still pending, and any Python call
    would fail for it. So we take the exception here, and raise it once the engine has returned.
    """

    @override
    @skip_frame
    def type_(self) -> Any:
        try:
            operator.call(repr, None)  # A call from C raises whatever is pending.
        except BaseException as error:
            if (errors := tls.get(_ERRORS)) is not None:
                cause = error.__cause__ if type(error) is SystemError else None
                errors.append(cause or error)
        return DeviceType.PrivateUse1


@contextmanager
def _raising_what_the_guard_took() -> Iterator[None]:
    outer = tls.get(_ERRORS)
    errors: list[BaseException] = []
    tls.put(_ERRORS, errors)
    try:
        yield
    except SystemError:  # The engine failed, and found no exception to show for it.
        if not errors:
            raise
    finally:
        tls.put(_ERRORS, outer)
    if errors:
        raise errors.pop()


@functools.cache
def _engine_has_device_thread() -> bool:
    """The engine starts its threads in the process's first backward, maybe before sim existed."""
    with memory.as_kernel(), torch.inference_mode(False), torch.enable_grad():
        leaf = torch.empty((), device="sim:0", requires_grad=True)
        try:
            torch.autograd.graph._engine_run_backward(
                (leaf,), (leaf.detach(),), False, False, (), True, True
            )
        except RuntimeError:
            return False
    return True


def _reaches_other_index(roots: Sequence[Tensor | GradientEdge]) -> bool:
    """Whether a gradient will flow through a sim device that has no thread."""
    with DisableTorchFunction():
        devices = {root.device for root in roots if isinstance(root, Tensor)}
    devices |= devices_of(nodes_behind(roots))
    return any(device.type == "sim" and device.index for device in devices)


def take_over_engine() -> None:
    run_backward = vars(torch.autograd)["_engine_run_backward"]

    @functools.wraps(run_backward)
    @skip_frame
    def run(roots: Sequence[Tensor | GradientEdge], *args: Any, **kwargs: Any) -> Any:
        # The engine fails an assertion if it looks for a thread that it does not have.
        threaded = (
            torch.autograd.is_multithreading_enabled()
            and runtime.is_initialized()  # A forked child may still run backward on the cpu.
            and _engine_has_device_thread()
            and not _reaches_other_index(roots)
        )
        with _raising_what_the_guard_took(), torch.autograd.set_multithreading_enabled(threaded):
            return run_backward(roots, *args, **kwargs)

    vars(torch.autograd)["_engine_run_backward"] = run
