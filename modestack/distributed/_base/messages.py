"""Sends and receives between some of the ranks of a mesh, within NCCL's rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from modestack._torch.disable import modes_disabled
from modestack.distributed._base.groups import group_for

# A global rank, and the contiguous tensor that goes to it or comes from it.
Message = tuple[int, Tensor]

_connected: WeakSet[dist.ProcessGroup] = WeakSet()


@dataclass(frozen=True)
class Peers:
    """Ranks that send to one another."""

    ranks: tuple[int, ...]  # global ranks
    me: int  # this rank's position among them
    group: dist.ProcessGroup  # It holds these ranks, and may hold others.
    on_whole_group: bool  # Whether every rank of `group` is on the mesh, and so makes each call.


def send_and_receive(
    peers: Peers, device: torch.device, sends: Sequence[Message], receives: Sequence[Message]
) -> Callable[[], None]:
    """Starts the messages, and returns a function that waits for them.

    Every rank of the mesh makes this call, even with nothing to send. NCCL has no tags, so the
    messages between two ranks must be listed in the same order on both.
    """
    if len(peers.ranks) == 1 or device.type == "meta":
        return lambda: None
    group = group_for(device, peers.group, peers.ranks)
    # They travel as bytes, since NCCL lacks some dtypes. Both sides skip an empty message.
    ops = [
        dist.P2POp(op, tensor.as_strided([tensor.numel()], [1]).view(torch.uint8), rank, group)
        for op, messages in ((dist.irecv, receives), (dist.isend, sends))
        for rank, tensor in messages
        if tensor.numel()
    ]
    if peers.on_whole_group:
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

    In a real exchange some rank may have no message, so the first batch is a byte around a ring.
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
