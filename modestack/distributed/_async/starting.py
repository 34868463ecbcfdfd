"""Starts a collective, and notes it as pending."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from modestack._torch.collectives import (
    group_of,
    has_side_effect,
    intercept_batches,
    is_broadcast_source,
    is_tracing,
    retarget_traced_call,
    trace_wait,
    uses_streams,
)
from modestack._torch.data_access import inner_tensors
from modestack._torch.disable import no_torch_function, writing_with_modes_disabled
from modestack._torch.operators import Operator, OpOverload, describe
from modestack._torch.subclasses import is_wrapper
from modestack._torch.trees import replaced
from modestack.distributed._async.draining import make_room, wait_for_all
from modestack.distributed._async.handle import Handle
from modestack.distributed._async.pending import Collective, Owner, use

# By group and type of device. One `Collective` stands for all the members that we see of a batch,
# and is None until the first.
_open_batches: dict[tuple[dist.ProcessGroup | None, str], Collective | None] = {}


def start(
    op: Operator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    owner: Owner | None,
) -> Any:
    """Runs a c10d operator after those that it depends on, and puts our handle in its result."""
    arguments = op.named(args, kwargs)
    reads, writes, _ = op.tensors_by_use(arguments)
    if is_broadcast_source(op.op, arguments):
        reads, writes = writes, reads
    if not (reads or writes):
        return op.op(*args, **kwargs)
    use(reads, writes)
    batch = _batch_for(op, arguments, (reads or writes)[0]) if _open_batches else None
    # Even a blocking member of a batch is launched only when the batch ends.
    is_async = arguments.get("async_op", True) or batch is not None
    if is_async:
        make_room()
    # Gloo and NCCL take an address and a count. Given strides, they raise or use the wrong memory.
    # Nor do they know of a lazy negation or conjugation.
    with no_torch_function():
        unfit = [tensor for tensor in (*reads, *writes) if _needs_copy(tensor)]
    copies = _contiguous_copies(unfit) if unfit else {}
    if copies:
        given, named = replaced((args, kwargs), lambda t: copies.get(id(t), t))
        result = op.op(*given, **named)
    else:
        result = op.op(*args, **kwargs)
        if not is_async:
            return result
    copy_back = [(t, copies[id(t)]) for t in writes if id(t) in copies]
    boxed = result[-1] if isinstance(result, tuple) else result
    work = dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None
    collective = batch or _collective_for(op, arguments, work, (reads or writes)[0])

    # A copy that is left for later is hidden from tracers, and cannot be made on fake tensors.
    later = is_async and not (copy_back and (is_tracing() or is_wrapper(copy_back[0][0])))
    if collective is not None and not collective.is_waited:
        if work is not None and (copy_back or not isinstance(work, Handle)):
            boxed = Handle(
                collective, collective.work or work, writes if copy_back else None
            ).boxed()
        if copies or not isinstance(work, Handle):
            collective.add([*reads, *copies.values()], writes, _aliased(copy_back) if later else [])
        collective.join(owner)
        if later:
            copy_back = []
        else:
            collective.wait()
    if copies:
        with no_torch_function(), torch.no_grad():
            for target, source in copy_back:
                target.copy_(source)
        retarget_traced_call(op.op, run_on_contiguous_copies)
    return (args[0] if copies else result[0], boxed) if isinstance(result, tuple) else boxed


@has_side_effect
def run_on_contiguous_copies(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Stands in a trace for a collective whose copies the tracer could not see."""
    started: Owner = {}
    result = start(describe(op), args, kwargs, started)
    wait_for_all(list(started))
    return result


def _needs_copy(tensor: Tensor) -> bool:
    """A subclass is left to copy its own inner tensor, as `CommTensor` does."""
    dense = tensor.layout is torch.strided and not tensor.is_nested
    is_lazy = tensor.is_neg() or tensor.is_conj()
    return dense and (is_lazy or not tensor.is_contiguous()) and not inner_tensors(tensor)


def _contiguous_copies(tensors: list[Tensor]) -> dict[int, Tensor]:
    with no_torch_function(), torch.no_grad():
        return {
            id(tensor): tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors
        }


def _aliased(copies: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """A collective does not bump its output's version, so the later copy goes through `.data`."""
    if not copies:
        return []
    with writing_with_modes_disabled([target for target, _ in copies]):
        return [(target.data, source) for target, source in copies]


def _collective_for(
    op: Operator, arguments: dict[str, Any], work: dist.Work | None, tensor: Tensor
) -> Collective | None:
    """None if the call is over, or runs on the current stream."""
    if isinstance(work, Handle):  # An outer block, or a CommTensor, has seen it already.
        return work.collective
    if work is None:
        return None
    collective = _new_collective(op, group_of(arguments), tensor)
    collective.work, collective.note_wait = work, trace_wait(op.op)
    return collective


def _new_collective(op: Operator, group: dist.ProcessGroup | None, tensor: Tensor) -> Collective:
    with no_torch_function():
        device = tensor.device
    if group is None or device.type in ("cpu", "meta") or is_wrapper(tensor):
        return Collective(op.name, None, uses_streams=False)
    return Collective(op.name, device, uses_streams(group, device))


def _batch_for(op: Operator, arguments: dict[str, Any], tensor: Tensor) -> Collective | None:
    """The open batch that a call will join. A member's own `Work`, if any, orders nothing."""
    with no_torch_function():
        # A subclass, such as `CommTensor`, has the device and the streams of what it holds.
        while inner := inner_tensors(tensor):
            tensor = inner[0]
        key = group_of(arguments), tensor.device.type
    if key in _open_batches and _open_batches[key] is None:
        _open_batches[key] = _new_collective(op, key[0], tensor)
    return _open_batches.get(key)


def _start_batch(
    group: dist.ProcessGroup, device_type: str, start: Callable[[], dist.Work | None]
) -> None:
    start()
    _open_batches.setdefault((group, device_type))  # An exception may have left the last one open.


def _end_batch(
    group: dist.ProcessGroup, device_type: str, end: Callable[[], dist.Work | None]
) -> dist.Work | None:
    batch = _open_batches.pop((group, device_type), None)
    if batch is None:
        return end()
    try:
        work = batch.work = end()
    except BaseException:
        batch.release()
        raise
    if work is None:  # A batch of blocking calls runs on the current stream.
        batch.finish()
        return None
    return Handle(batch, work)


# This cannot wait for the first block or `CommTensor`, which may be made inside a batch.
intercept_batches(_start_batch, _end_batch)
