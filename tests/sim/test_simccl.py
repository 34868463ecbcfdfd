"""simccl keeps NCCL's rules. On a GPU the same tests check NCCL, but for those where it hangs."""

import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning", "ignore:barrier")
three_ranks = pytest.mark.ranks(3)


class Group:
    """A new group of all ranks, with the accelerator's backend alone."""

    def __init__(self, device, **options):
        self.device, self.rank, self.size = device, dist.get_rank(), dist.get_world_size()
        self.group = dist.new_group(backend=dist.get_default_backend_for_device(device), **options)

    def tensor(self, values, dtype=torch.float32):
        return torch.tensor(values, device=self.device).to(dtype)

    def batch(self, *members):
        return dist.batch_isend_irecv([dist.P2POp(*member, self.group) for member in members])

    def ring(self, sent, received):
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        return self.batch((dist.irecv, received, before), (dist.isend, sent, after))


@pytest.fixture(scope="module")
def g(ms_mesh):
    if ms_mesh.device_type == "cpu":
        pytest.skip("the ranks need an accelerator")
    return Group(ms_mesh.device_type)


@pytest.fixture
def fresh(ms_mesh):
    """For a test that leaves its group unusable, and that NCCL would never finish."""
    if ms_mesh.device_type != "sim":
        pytest.skip("NCCL hangs here")
    yield Group("sim")
    dist.barrier()


@three_ranks
@pytest.mark.parametrize("async_op", [False, True])
def test_each_collective_gives_its_values(g, async_op):
    def run(collective, *args, **kwargs):
        work = collective(*args, group=g.group, async_op=async_op, **kwargs)
        assert work.wait() if async_op else work is None

    def blank(*sizes):
        return [g.tensor([-1] * size) for size in sizes]

    def lists(tensors):
        return [t.tolist() for t in tensors]

    rank = g.rank
    table = torch.arange(9.0).view(3, 3) ** 2  # a row for each rank
    row = table[rank].tolist()

    run(dist.all_reduce, t := g.tensor(row))
    assert t.tolist() == table.sum(0).tolist()
    run(dist.reduce, t := g.tensor(row), 1)
    assert t.tolist() == (table.sum(0).tolist() if rank == 1 else row)
    run(dist.broadcast, t := g.tensor(row), 2)
    assert t.tolist() == table[2].tolist()
    run(dist.all_gather, out := blank(3, 3, 3), g.tensor(row))
    assert lists(out) == table.tolist()
    run(dist.all_gather, out := blank(1, 2, 3), g.tensor(row[: rank + 1]))
    assert lists(out) == [table[n, : n + 1].tolist() for n in range(3)]
    run(dist.all_gather_into_tensor, t := g.tensor([0] * 9), g.tensor(row))
    assert t.tolist() == table.flatten().tolist()
    run(dist.gather, g.tensor(row), out := blank(3, 3, 3) if rank == 1 else None, 1)
    assert rank != 1 or lists(out) == table.tolist()
    rows = list(g.tensor(table.tolist()))
    run(dist.scatter, t := g.tensor([0] * 3), rows if rank == 2 else None, 2)
    assert t.tolist() == row
    run(dist.reduce_scatter, t := g.tensor([0]), list(g.tensor(row).split(1)))
    assert t.item() == table.sum(0)[rank]
    run(dist.reduce_scatter_tensor, t := g.tensor([0]), g.tensor(row))
    assert t.item() == table.sum(0)[rank]
    run(dist.all_to_all, out := blank(1, 1, 1), list(g.tensor(row).split(1)))
    assert torch.cat(out).tolist() == table[:, rank].tolist()
    run(dist.all_to_all_single, t := g.tensor([0] * 3), g.tensor(row))
    assert t.tolist() == table[:, rank].tolist()
    run(dist.all_to_all_single, t := blank(3 * rank)[0], g.tensor(row), [rank] * 3, [0, 1, 2])
    assert t.tolist() == table.split([0, 1, 2], dim=1)[rank].flatten().tolist()
    run(dist.barrier)
    dist.all_gather_object(objects := [None] * 3, {"rank": rank}, group=g.group)
    assert objects == [{"rank": n} for n in range(3)]


@three_ranks
def test_reductions_and_types(g):
    table = torch.tensor([[1, 6], [2, 4], [6, 2]])
    expected = {"SUM": [9, 12], "AVG": [3, 4], "PRODUCT": [12, 48], "MIN": [1, 2], "MAX": [6, 6]}
    for dtype in (torch.uint8, torch.int64, torch.float64):
        for name, values in expected.items():
            t = g.tensor(table[g.rank].tolist(), dtype)
            dist.all_reduce(t, getattr(dist.ReduceOp, name), g.group)
            assert t.tolist() == pytest.approx(values)
    dist.all_reduce(t := g.tensor([g.rank, 0], torch.bool), group=g.group)
    assert t.tolist() == [True, False]
    dist.all_reduce(t := g.tensor([1 + 2j], torch.complex64), group=g.group)
    assert t.item() == 3 + 6j
    with pytest.raises(ValueError, match="BAND"):
        dist.all_reduce(g.tensor([1], torch.int32), dist.ReduceOp.BAND, g.group)


@three_ranks
def test_what_nccl_refuses_is_refused_and_the_group_lives_on(g):
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2), group=g.group)
    with pytest.raises(TypeError, match="not supported"):
        dist.broadcast(g.tensor([1], torch.int16), 0, g.group)
    with pytest.raises(ValueError, match="contiguous"):
        dist.broadcast(g.tensor([[1, 2], [3, 4]])[:, 0], 0, g.group)
    with pytest.raises(ValueError, match="non-overlapping and dense"):
        dist.isend(g.tensor([1, 2, 3])[::2], (g.rank + 1) % 3, g.group)
    with pytest.raises(RuntimeError, match="not support"):
        dist.irecv(g.tensor([1]), group=g.group)
    dist.all_reduce(t := g.tensor([1]), group=g.group)
    assert t.item() == 3


@three_ranks
def test_tags_are_ignored(g):
    if g.rank == 0:
        dist.send(g.tensor([1]), 1, g.group, tag=1)
        dist.send(g.tensor([2]), 1, g.group, tag=2)
    elif g.rank == 1:
        dist.recv(first := g.tensor([0]), 0, g.group, tag=2)
        dist.recv(second := g.tensor([0]), 0, g.group, tag=1)
        assert (first.item(), second.item()) == (1, 2)


@three_ranks
@pytest.mark.parametrize("size", [1, 100_000])
def test_a_batch_has_one_work_and_its_future_holds_nothing(g, size):
    sent, received = g.tensor([g.rank]).repeat(size), g.tensor([-1]).repeat(size)
    (work,) = g.ring(sent, received)
    assert work.get_future().done() and work.get_future().value() == []
    work.wait()
    assert received.unique().item() == (g.rank - 1) % 3


@three_ranks
def test_tensors_travel_in_the_order_of_their_memory(g):
    received = g.tensor([[0, 0], [0, 0]])
    g.ring(g.tensor([[1, 2], [3, 4]]).t(), received)[0].wait()
    assert received.tolist() == [[1, 2], [3, 4]]


@three_ranks
def test_a_groups_calls_run_in_order_and_a_future_follows_its_call(g):
    t = g.tensor([1])
    dist.all_reduce(t, group=g.group, async_op=True)
    future = dist.all_reduce(t, group=g.group, async_op=True).get_future()
    assert future.then(lambda done: done.value()[0] * 2).wait().item() == 18


@three_ranks
def test_any_ranks_may_batch_once_the_group_has_run_a_collective(g):
    dist.all_reduce(t := g.tensor([g.rank]), group=g.group)
    if g.rank < 2:
        g.batch((dist.irecv, t, 0) if g.rank else (dist.isend, t + 1, 1))[0].wait()
    assert t.item() == (4 if g.rank == 1 else 3)


@three_ranks
def test_a_subgroup_numbers_its_own_ranks(g):
    pair = dist.new_group([0, 2], backend=dist.get_backend(g.group))
    if g.rank != 1:
        dist.broadcast(t := g.tensor([g.rank]), 2, pair)
        assert t.item() == 2
        dist.send(t + 1, 0, pair) if g.rank else dist.recv(t, 2, pair)
        assert t.item() == (2 if g.rank else 3)


@three_ranks
def test_a_gloo_group_still_takes_sim_tensors_with_gloos_rules(fresh):
    t = fresh.tensor([fresh.rank], torch.int32)
    dist.all_reduce(t, dist.ReduceOp.BOR, dist.new_group(backend="gloo"))
    assert t.item() == 3


@three_ranks
def test_functional_collectives_and_ddp(g):
    t = g.tensor([g.rank] * 3)
    assert funcol.all_reduce(t, "avg", g.group).tolist() == pytest.approx([1] * 3)
    assert funcol.reduce_scatter_tensor(t, "sum", 0, g.group).tolist() == [3]
    both = funcol.all_gather_into_tensor_coalesced([t[:1], t[:1] + 1], g.group)
    assert [each.tolist() for each in both] == [[0, 1, 2], [1, 2, 3]]
    model = torch.nn.Linear(3, 1).to(g.device)
    ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=g.group)
    for _ in range(3):
        ddp(t).sum().backward()
    assert model.weight.grad[0].tolist() == pytest.approx([3] * 3)


@three_ranks
def test_is_completed_lags_behind_wait_until_the_device_is_synchronized(fresh):
    work = dist.all_reduce(t := fresh.tensor([1]), group=fresh.group, async_op=True)
    work.wait()
    assert not work.is_completed()
    torch.sim.synchronize()
    assert work.is_completed() and t.item() == 3
    work = dist.all_reduce(t, group=fresh.group, async_op=True)
    while not work.is_completed():
        time.sleep(0.01)
    assert t.item() == 9


@three_ranks
def test_collectives_are_no_host_syncs(fresh):
    t, received = fresh.tensor([1]), fresh.tensor([0])
    torch.sim.set_sync_debug_mode("error")
    try:
        fresh.ring(t, received)[0].wait()
        dist.all_reduce(received, group=fresh.group)
    finally:
        torch.sim.set_sync_debug_mode("default")
    assert received.item() == 3


@three_ranks
def test_an_error_in_a_batch_leaves_the_group_usable(fresh):
    with pytest.raises(TypeError, match="int16"):
        fresh.ring(fresh.tensor([1], torch.int16), fresh.tensor([1], torch.int16))
    dist.all_reduce(t := fresh.tensor([1]), group=fresh.group)
    assert t.item() == 3


@three_ranks
@pytest.mark.parametrize(
    ("third", "why"),
    [
        ("calls the same group", "rank 2 skipped it"),
        ("calls another group", "all_reduce on rank 2 waits for rank"),
        ("stays away", "rank 2 did not come within 1 s"),
    ],
)
def test_a_first_batch_needs_every_rank(fresh, third, why):
    t = fresh.tensor([1])
    dist.all_reduce(t.clone())
    tried = Group("sim", timeout=timedelta(seconds=1)) if third == "stays away" else fresh
    if fresh.rank < 2:
        with pytest.raises(RuntimeError, match=f"every rank .* first batch_isend_irecv.*{why}"):
            tried.batch((dist.irecv, t, 0) if fresh.rank else (dist.isend, t, 1))
    if third == "stays away":
        dist.barrier()
    dist.all_reduce(t, group=fresh.group if third == "calls the same group" else None)
    assert t.item() == 3


def receive_first(g, t):
    if g.rank < 2:
        works = dist.irecv(t, 1 - g.rank, g.group), dist.isend(t + 1, 1 - g.rank, g.group)
        works[0].wait()
    return g.rank < 2


def large_send_first(g, t):
    if g.rank < 2:
        dist.send(t.repeat(100_000), 1 - g.rank, g.group)
    return g.rank < 2


def groups_in_different_orders(g, t):
    groups = [g.group, Group("sim").group]
    for group in groups[:: 1 if g.rank else -1]:
        dist.all_reduce(t, group=group)
    return True


def first_sends_round_a_ring(g, t):
    dist.isend(t, (g.rank + 1) % 3, g.group)
    dist.recv(t + 1, (g.rank - 1) % 3, g.group)
    return True


@three_ranks
@pytest.mark.parametrize(
    "program",
    [receive_first, large_send_first, groups_in_different_orders, first_sends_round_a_ring],
)
def test_a_deadlock_is_raised_with_who_waits_for_whom(fresh, program):
    try:
        took_part = program(fresh, fresh.tensor([1]))
    except dist.DistBackendError as error:
        assert "Deadlock" in str(error) and "on rank 0 waits for rank" in str(error)
    else:
        assert not took_part


@three_ranks
def test_a_slow_rank_is_no_deadlock(fresh):
    t = fresh.tensor([fresh.rank])
    if fresh.rank == 2:
        time.sleep(1.6)
    else:
        dist.recv(t, fresh.rank + 1, fresh.group)
    if fresh.rank:
        dist.send(t, fresh.rank - 1, fresh.group)
    assert t.item() == 2


@three_ranks
@pytest.mark.parametrize("differs", ["collective", "size", "root"])
def test_calls_that_do_not_match_are_raised_on_every_rank(fresh, differs):
    odd = fresh.rank == 2
    t = fresh.tensor([1] * (2 if odd and differs == "size" else 1))
    with pytest.raises(dist.DistBackendError, match=r"expected .* but got .*NCCL would hang"):
        if odd and differs == "collective":
            dist.all_reduce(t, group=fresh.group)
        dist.broadcast(t, 1 if odd and differs == "root" else 0, fresh.group)
        dist.barrier(fresh.group)


@three_ranks
def test_a_receive_that_nothing_matches_times_out(fresh):
    impatient = Group("sim", timeout=timedelta(seconds=1))
    if fresh.rank == 0:
        with pytest.raises(dist.DistBackendError, match="timed out after 1 s, waiting for rank 1"):
            dist.recv(fresh.tensor([0]), 1, impatient.group)


@pytest.mark.ranks(4)
def test_dtensor_on_a_mesh_of_two_dims(ms_mesh):
    mesh = init_device_mesh(ms_mesh.device_type, (2, 2))
    whole = torch.arange(35.0).view(5, 7)
    x = distribute_tensor(whole.to(mesh.device_type), mesh, [Shard(0), Shard(1)])
    assert x.redistribute(mesh, [Shard(1), Replicate()]).full_tensor().tolist() == whole.tolist()
    total = x.sum(0)
    assert total.placements[0] == Partial()
    assert total.redistribute(mesh, [Shard(0)] * 2).full_tensor().tolist() == whole.sum(0).tolist()


SCRIPT = """
import torch, torch.distributed as dist
from modestack.testing import enable_sim

def works(device):
    try:
        dist.all_reduce(torch.ones(1, device=device))
    except RuntimeError:
        return False
    return True

enable_sim()
for backend in ("simccl", None, "cpu:gloo,sim:simccl", "gloo"):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    print(works("cpu"), works("sim"))
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.mark.skipif(not hasattr(torch, "sim"), reason="it is about sim")
def test_each_way_to_name_the_backend():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["False True"] * 2 + ["True True"] * 2, result.stderr
    assert result.returncode == 0


TWO_RANKS = """
import sys, torch, torch.distributed as dist
from modestack.testing import enable_sim

enable_sim()
rank, device = int(sys.argv[1]), torch.device("sim", 0)
dist.init_process_group("simccl", sys.argv[2], rank=rank, world_size=2, device_id=device)
if rank == 0:
    sent, received = torch.ones(1, device=device), torch.zeros(1, device=device)
    ops = [dist.P2POp(dist.isend, sent, 0), dist.P2POp(dist.irecv, received, 0)]
    dist.batch_isend_irecv(ops)[0].wait()
    print(received.item())
    dist.all_reduce(sent)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch, "sim"), reason="it is about sim")
def test_a_bound_group_needs_no_first_batch_and_an_exited_rank_is_named(tmp_path):
    commands = [[sys.executable, "-c", TWO_RANKS, n, (tmp_path / "store").as_uri()] for n in "01"]
    with subprocess.Popen(commands[1]):
        result = subprocess.run(commands[0], capture_output=True, text=True, timeout=120)
    assert result.stdout == "1.0\n"
    assert "all_reduce on rank 0 needs rank 1, which has exited" in result.stderr
