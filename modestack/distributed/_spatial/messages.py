"""Sends and receives between the ranks of an axis, within NCCL's rules."""

from collections.abc import Callable, Sequence
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from modestack._torch.disable import modes_disabled
from modestack.distributed._base.groups import group_for
from modestack.distributed._base.layout import Axis

# A global rank, and the contiguous tensor that goes to it or comes from it.
Message = tuple[int, Tensor]

_connected: WeakSet[dist.ProcessGroup] = WeakSet()


def send_and_receive(
    axis: Axis, device: torch.device, sends: Sequence[Message], receives: Sequence[Message]
) -> Callable[[], None]:
    """Starts the messages, and returns a function that waits for them.

    Every rank of the mesh makes this call, even with nothing to send. NCCL has no tags, so the
    messages between two ranks must be listed in the same order on both.
    """
    if len(axis.ranks) == 1 or device.type == "meta":
        return lambda: None
    group = group_for(device, axis.group, axis.ranks)
    # They travel as bytes, since NCCL lacks some dtypes. The ranks along an axis agree in every
    # other dim, so both sides skip an empty message.
    ops = [
        dist.P2POp(op, tensor.view(-1).view(torch.uint8), rank, group)
        for op, messages in ((dist.irecv, receives), (dist.isend, sends))
        for rank, tensor in messages
        if tensor.numel()
    ]
    if axis.on_whole_group:
        if device.type != "cpu" and group not in _connected:
            _connect(group, device)
        works = dist.batch_isend_irecv(ops) if ops else []
    else:
        works = _one_by_one(ops)

    def wait() -> None:
        for work in works:
            work.wait()
        ops.clear()  # Until now it has kept the outgoing tensors alive.

    return wait


def _connect(group: dist.ProcessGroup, device: torch.device) -> None:
    """A group's first batch builds NCCL's communicator, and hangs unless every rank is in it.

    In a real exchange some rank may have no halo, so the first batch is a byte around a ring.
    """
    rank, size = group.rank(), group.size()
    # A checkpoint that counts operators must not see more of them in the first step.
    with modes_disabled():
        sent, received = torch.zeros(2, 1, dtype=torch.uint8, device=device)
        ring = [
            dist.P2POp(dist.irecv, received, group=group, group_peer=(rank - 1) % size),
            dist.P2POp(dist.isend, sent, group=group, group_peer=(rank + 1) % size),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
    _connected.add(group)


def _one_by_one(ops: Sequence[dist.P2POp]) -> list[dist.Work]:
    """For a group with ranks outside the mesh, which would never join its first batch.

    A single send needs only its two ranks, but may block until it is received. So every rank takes
    the pairs in ascending order, and in each the lower rank sends first.
    """
    me = dist.get_rank()
    ordered = sorted(ops, key=lambda op: (op.peer, (op.op is dist.isend) == (me > op.peer)))
    return [op.op(op.tensor, op.peer, op.group) for op in ordered]
