"""Collectives in torch's coalescing manager, which launches them when its block ends."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager

from modestack.distributed import auto_wait

pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning"),
]

# Each writes `out`, and the list is what it then holds. Torch merges calls of the first two kinds.
MEMBERS = {
    "all_reduce": (lambda out, mine, **k: dist.all_reduce(out, **k), [3, 3]),
    "all_gather_into_tensor": (dist.all_gather_into_tensor, [1, 2]),
    "broadcast": (lambda out, mine, **k: dist.broadcast(out, 1, **k), [2, 2]),
}


@pytest.fixture
def device(late):
    if late.device == "cpu":
        pytest.skip("gloo has no batches")
    dist.all_reduce(mine := late.mine())  # NCCL connects on a group's first call.
    return mine.device


def two_outputs(late, way, strided):
    table = late.mine().view(2, 2)
    return [way.wrap(view) for view in table.unbind(1 if strided else 0)]


@pytest.mark.parametrize("async_ops", [False, True])
@pytest.mark.parametrize("name", MEMBERS)
def test_every_member_has_its_result_after_the_batch(late, way, device, name, async_ops):
    call, right = MEMBERS[name]
    for strided in (False, True):
        with way.block():
            outs = two_outputs(late, way, strided)
            late.hold()
            if not async_ops:
                late.release()
            with _coalescing_manager(device=device, async_ops=async_ops) as batch:
                for out in outs:
                    call(out, late.mine(1), async_op=async_ops)
            late.release()
            assert [out.tolist() for out in outs] == [right, right]
            batch.wait()


@pytest.mark.parametrize("strided", [False, True])
def test_a_blocking_member_of_an_asynchronous_batch(late, way, device, strided):
    if late.device == "cuda":
        pytest.skip("NCCL orders only the last member's stream")
    with way.block():
        first, second = two_outputs(late, way, strided)
        with late.held(), _coalescing_manager(device=device, async_ops=True):
            dist.broadcast(first, 1)
            dist.broadcast(second, 1, async_op=True)
        assert first.tolist() == [2, 2]


def test_a_block_may_lie_inside_the_batch(late, device):
    column = late.mine().view(2, 2)[:, 0]
    with _coalescing_manager(device=device), auto_wait():
        dist.broadcast(column, 1)
    assert column.tolist() == [2, 2]


def test_a_cpu_collective_is_no_member_of_a_batch_on_the_device(late, way, device):
    with way.block(), _coalescing_manager(device=device):
        dist.broadcast(way.wrap(late.mine()), 1)
        column = way.wrap(torch.full((2, 2), late.rank + 1.0, device="cpu")[:, 0])
        dist.broadcast(column, 1)
        assert column.tolist() == [2, 2]


@pytest.mark.parametrize("strided", [False, True])
def test_calls_that_are_merged_without_a_batch(late, way, strided):
    with way.block():
        outs = two_outputs(late, way, strided)
        with late.held(), _coalescing_manager(async_ops=True):
            for out in outs:
                dist.all_reduce(out)
        assert [out.tolist() for out in outs] == [[3, 3], [3, 3]]
