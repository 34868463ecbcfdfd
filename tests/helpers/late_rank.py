"""Collectives on two ranks, of which rank 1 is late, so that rank 0 can read too early."""

import itertools
import time
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist

from modestack.distributed import CommTensor, auto_wait

DELAY = 0.03
_turns = itertools.count()


class Late:
    """Holds rank 1 back until rank 0 says so, which makes stale reads certain."""

    def __init__(self, mesh):
        self.rank = dist.get_rank()
        self.peer = 1 - self.rank
        self.device = mesh.device_type
        self.store = dist.distributed_c10d._get_default_store()
        self.turn = None
        # A GPU blocks the host to connect, allocate or load a kernel, and so may need the other
        # rank at any call. There rank 1 is only delayed, and stale reads are not certain.
        self.is_certain = self.device in ("cpu", "sim")

    def full(self, value, size=4):
        return torch.full((size,), float(value), device=self.device)

    def mine(self, size=4):
        return self.full(self.rank + 1, size)

    def hold(self):
        self.turn = next(_turns)
        if self.rank == 1:
            if self.is_certain:
                self.store.wait([f"late{self.turn}"], timedelta(seconds=20))
            time.sleep(DELAY)

    def release(self):
        if self.rank == 0:
            self.store.set(f"late{self.turn}", "")

    @contextmanager
    def held(self):
        """Rank 1 starts only after rank 0 has left this block, so a wait inside it would hang."""
        self.hold()
        yield
        self.release()


class Way:
    def __init__(self, block, wrap):
        self.block, self.wrap = block, wrap


WAYS = {
    "auto_wait": Way(auto_wait, lambda t: t),
    "CommTensor": Way(nullcontext, CommTensor),
    "both": Way(auto_wait, CommTensor),
}
BARE = Way(nullcontext, lambda t: t)


def collectives():
    """Each takes (late, output), and starts something that ends by writing rank 0's output."""
    now = {"async_op": True}

    def pair(late):
        return [late.mine(), late.mine()]

    def point_to_point(late, out):
        return dist.isend(out, 0) if late.rank else dist.irecv(out, 1)

    def batch(late, out):
        sent = CommTensor(late.mine()) if isinstance(out, CommTensor) else late.mine()
        ops = [dist.P2POp(dist.isend, sent, late.peer), dist.P2POp(dist.irecv, out, late.peer)]
        return dist.batch_isend_irecv(ops)

    def halves(out):
        return list(out.chunk(2))

    return {
        "all_reduce": lambda late, out: dist.all_reduce(out, **now),
        "broadcast": lambda late, out: dist.broadcast(out, 1, **now),
        "reduce": lambda late, out: dist.reduce(out, 0, **now),
        "all_gather": lambda late, out: dist.all_gather(halves(out), late.mine(2), **now),
        "all_gather_into_tensor": lambda late, out: dist.all_gather_into_tensor(
            out, late.mine(2), **now
        ),
        "gather": lambda late, out: dist.gather(
            late.mine(2), None if late.rank else halves(out), 0, **now
        ),
        "scatter": lambda late, out: dist.scatter(out, pair(late) if late.rank else None, 1, **now),
        "reduce_scatter": lambda late, out: dist.reduce_scatter(out, pair(late), **now),
        "reduce_scatter_tensor": lambda late, out: dist.reduce_scatter_tensor(
            out, late.mine(8), **now
        ),
        "all_to_all": lambda late, out: dist.all_to_all(halves(out), halves(late.mine()), **now),
        "all_to_all_single": lambda late, out: dist.all_to_all_single(out, late.mine(), **now),
        "irecv": point_to_point,
        "batch_isend_irecv": batch,
        "ProcessGroup.allreduce": lambda late, out: dist.group.WORLD.allreduce([out]),
    }


COLLECTIVES = collectives()


def wait(works):
    for work in works if isinstance(works, list) else [works]:
        work.wait()
