"""simccl: a backend for sim tensors that keeps NCCL's rules, and raises where NCCL would hang.

`collectives` checks a call and turns it into messages, `backend` chooses its communicator and
gives it a `Work`, `streams` runs each communicator's calls in order, and `sockets` carries the
messages between the processes of one machine. Each uses only those after it.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from modestack._torch.collectives import intercept_batches
from modestack._torch.dynamo import skip_frame
from modestack._torch.sim import memory, runtime
from modestack._torch.sim.simccl import backend, collectives


@functools.cache  # which keeps the library, and so its kernels, alive
def register() -> torch.library.Library:
    """Call it after sim's kernels are registered: they go on serving groups that use gloo."""
    dist.Backend.register_backend("simccl", backend.create, extended_api=True, devices=["sim"])
    dist.Backend.default_device_backend_map["sim"] = "simccl"
    runtime.on_synchronize.append(backend.synchronize)
    intercept_batches(
        functools.partial(_for_simccl, backend.Backend.start_batch),
        functools.partial(_for_simccl, backend.Backend.end_batch),
        is_backend=True,
    )

    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that we override kernels, as we mean to
        for name in collectives.OPERATORS:
            op = getattr(torch.ops.c10d, name).default
            kernel = functools.partial(_kernel, op, torch.library.get_kernel(op, "PrivateUse1"))
            library.impl(op, kernel, "PrivateUse1", with_keyset=True, allow_override=True)
    return library


def _for_simccl(
    ours: Callable[[backend.Backend], dist.Work | None],
    group: dist.ProcessGroup,
    device_type: str,
    original: Callable[[], dist.Work | None],
) -> dist.Work | None:
    """A batch starts and ends in C++ methods of the backend, which Python cannot override."""
    found = backend.of(group) if device_type == "sim" else None
    return original() if found is None else ours(found)


@skip_frame
def _kernel(op: Any, on_gloo: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    parameters = op._schema.arguments
    arguments = {p.name: p.default_value for p in parameters}
    arguments |= dict(zip(arguments, args, strict=False)) | kwargs
    group = backend.of(dist.ProcessGroup.unbox(arguments["process_group"]))
    if group is None:
        with torch._C.DisableTorchFunction():
            return on_gloo.call_boxed(keys, *args, **kwargs)
    with memory.as_kernel():
        work = collectives.run(op.overloadpacket.__name__, group, arguments)
    boxed = dist.Work.boxed(work)  # type: ignore[arg-type]  # None gives C++'s null pointer
    return (args[0], boxed) if len(op._schema.returns) > 1 else boxed
