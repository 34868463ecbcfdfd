"""`auto_wait` and `CommTensor` on real ranks. Rank 1 is late, so rank 0 can read too early."""

import copy
import io
import pickle
import sys
import time
import weakref
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode

import modestack as ms
from modestack.distributed import CommTensor, auto_wait
from modestack.distributed._transfers import Transfer

pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning"),
]
DELAY = 0.03


class Late:
    """Holds rank 1 back until rank 0 says so, which makes stale reads certain."""

    def __init__(self, mesh):
        self.rank = dist.get_rank()
        self.peer = 1 - self.rank
        self.device = mesh.device_type
        self.store = dist.distributed_c10d._get_default_store()
        self.turn = 0

    def full(self, value, size=4):
        return torch.full((size,), float(value), device=self.device)

    def mine(self, size=4):
        return self.full(self.rank + 1, size)

    def hold(self):
        self.turn += 1
        if self.rank == 1:
            if self.device == "cpu":  # NCCL blocks the caller while it connects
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


@pytest.fixture(scope="module")
def late(ms_mesh):
    return Late(ms_mesh)


class Way:
    def __init__(self, block, wrap):
        self.block, self.wrap = block, wrap


WAYS = {
    "auto_wait": Way(auto_wait, lambda t: t),
    "CommTensor": Way(nullcontext, CommTensor),
    "both": Way(auto_wait, CommTensor),
}
BARE = Way(nullcontext, lambda t: t)


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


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


def stale_and_right(late, start, read):
    """What plain torch gives rank 0 before and after the wait."""
    out = late.mine()
    with late.held():
        works = start(late, out)
        stale = read(out) if late.device == "cpu" else None  # NCCL's first call blocks
    wait(works)
    return stale, read(out)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_each_collective_is_waited_for_at_the_first_use(late, way, name):
    start = COLLECTIVES[name]
    if name == "all_to_all" and late.device == "cpu":
        try:
            wait(start(late, late.mine()))
        except RuntimeError:
            pytest.skip("this release's gloo has no all_to_all")
    stale, right = stale_and_right(late, start, lambda t: (t * 2).tolist())
    with way.block():
        out = way.wrap(late.mine())
        with late.held():
            works = start(late, out)
        seen = (out * 2).tolist()
        wait(works)
        out.add_(1)
        wait(works)  # plain gloo would hang here, or write the output again
        after = (out * 2 - 2).tolist()
    if late.rank == 0:
        assert seen == after == right != stale


def test_outputs_in_a_list_are_waited_for_in_inference_mode(late, way):
    with torch.inference_mode(), way.block():
        out = way.wrap(late.mine())
        with late.held():
            COLLECTIVES["all_gather"](late, out)
        assert out.tolist() == [1, 1, 2, 2]


def saved(t):
    file = io.BytesIO()
    torch.save(t, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False).tolist()


def into_plain(t):
    target = torch.zeros(4, device=t.device)
    target[:] = t
    return target.tolist()


def inferring(read):
    return torch.inference_mode()(lambda t: read(t).tolist())


READS = {
    "keyword": lambda t: torch.add(input=torch.zeros_like(t), other=t).tolist(),
    "list": lambda t: torch.cat([torch.zeros_like(t), t]).tolist(),
    "foreach": lambda t: torch._foreach_mul([t], 2)[0].tolist(),
    "setitem": into_plain,
    "item": lambda t: t[0].item(),
    "tolist": lambda t: t.tolist(),
    "numpy": lambda t: t.numpy(force=True).tolist(),
    "asarray": lambda t: np.asarray(t.cpu()).tolist(),
    "dlpack": lambda t: torch.from_dlpack(t).tolist(),
    "repr": lambda t: repr(t).removeprefix("CommTensor(").partition("]")[0],
    "format": lambda t: f"{t[0]:.1f}",
    "tensor of items": lambda t: torch.tensor([t[0], t[1]]).tolist(),
    "legacy tensor of items": lambda t: torch.Tensor([t[0], t[1]]).tolist(),
    "tensor": lambda t: torch.asarray(t, copy=True).tolist(),
    "new_tensor": lambda t: torch.zeros(1).new_tensor(t).tolist(),
    "beyond a view": lambda t: torch.as_strided_copy(t[:0], (4,), (1,)).tolist(),
    "deepcopy": lambda t: copy.deepcopy(t).tolist(),
    "pickle": lambda t: pickle.loads(pickle.dumps(t)).tolist(),
    "save": saved,
    "vmap": lambda t: torch.vmap(torch.sin)(t).tolist(),
    "conjugate": lambda t: (torch.view_as_complex(t.view(2, 2)).conj() * 1).tolist(),
    "copying reshape in inference": inferring(lambda t: t.view(2, 2).t().reshape(4)),
    "cast in inference": inferring(lambda t: t.to(torch.float64)),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", READS)
def test_each_way_to_read_waits(late, way, name):
    stale, right = stale_and_right(late, COLLECTIVES["all_reduce"], READS[name])
    with way.block():
        t = way.wrap(late.mine())
        with late.held():
            dist.all_reduce(t, async_op=True)
        assert READS[name](t) == right
    assert late.rank or stale != right


def test_a_collective_started_in_inference_mode_may_end_outside_it(late, way):
    with way.block():
        with torch.inference_mode(), late.held():
            out = way.wrap(late.mine())
            COLLECTIVES["reduce_scatter_tensor"](late, out)
        assert out.tolist() == [3] * 4


@pytest.mark.parametrize(
    "grow",
    [lambda t: t[4:].resize_(10_000), lambda t: torch.ones(10_000, out=t[4:4])],
    ids=["resize_", "out"],
)
def test_growing_another_slice_waits_before_it_moves_the_storage(late, way, grow):
    with way.block():
        buffer = way.wrap(late.mine(8))
        with late.held():
            dist.all_reduce(buffer[:4], async_op=True)
        grow(buffer)
        assert buffer[:4].tolist() == [3] * 4


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("where", ["around backward", "in the function"])
def test_a_checkpoints_recompute_waits(late, where, use_reentrant):
    def scaled(x):
        t = late.mine()
        with auto_wait() if where == "in the function" else nullcontext():
            with late.held():
                dist.all_reduce(t, async_op=True)
            return x * (t + 0)

    x = late.full(1).requires_grad_()
    with auto_wait() if where == "around backward" else nullcontext():
        ms.checkpoint(scaled, x, use_reentrant=use_reentrant).sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_a_view_made_earlier_waits(late, way):
    t = way.wrap(late.mine())
    view = t.view(2, 2)[1].detach()
    with way.block():
        with late.held():
            dist.all_reduce(t, async_op=True)
        assert view.sum() == 6


def test_a_dtensor_waits_for_its_local_tensor(late, ms_mesh):
    local = late.mine()
    whole = DTensor.from_local(local, ms_mesh, [Replicate()])
    whole * 2  # so that its planning does not outlast the delay
    with auto_wait():
        with late.held():
            dist.all_reduce(local, async_op=True)
        doubled = whole * 2
    assert doubled.to_local().tolist() == [6] * 4


def test_a_sparse_tensor_waits(late):
    if late.device != "cpu":
        pytest.skip("only gloo reduces sparse tensors")
    t = late.mine().to_sparse()
    with auto_wait():
        with late.held():
            dist.all_reduce(t, async_op=True)
        assert t._values().sum() == 12


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.zero_(),
        lambda t: t[1:].mul_(0),
        lambda t: torch.zeros(4, out=t),
        lambda t: torch.batch_norm(
            torch.zeros(2, 4, device=t.device), None, None, t, t.clone(), True, 1.0, 1e-5, False
        ),
    ],
    ids=["in place", "view", "out", "running mean"],
)
def test_a_write_waits_for_a_send_and_a_read_does_not(late, way, write):
    def received(way, early):
        with way.block():
            t = way.wrap(late.mine())
            with late.held():
                work = dist.irecv(t, 0) if late.rank else dist.isend(t, 1)
                assert late.rank or t.sum() == 4
                if early and late.rank == 0:
                    write(t)
            if not early and late.rank == 0:
                write(t)
            work.wait()
        return t.tolist()

    assert late.device != "cpu" or received(BARE, early=True) != [1] * 4
    assert received(way, early=False) == [1] * 4 or late.rank == 0


@pytest.mark.parametrize("grad_mode", [nullcontext, torch.inference_mode])
def test_unrelated_work_metadata_and_disjoint_slices_do_not_wait(late, way, grad_mode):
    with grad_mode(), way.block():
        buffer = way.wrap(late.mine(8))
        with late.held():
            dist.all_reduce(buffer[:4], async_op=True)
            assert (buffer.shape, buffer.stride(), len(buffer)) == ((8,), (1,), 8)
            assert torch.zeros_like(buffer).sum() == buffer.new_zeros(1) == 0
            assert buffer.new_tensor([1.0]) == 1 and torch.as_tensor(buffer) is buffer
            assert buffer.tensor_split(2)[1].sum() == late.mine(1).expand_as(buffer)[4:].sum()
            assert late.full(1).double().type_as(buffer).dtype == torch.result_type(buffer, 1)
            first, second = buffer.reshape(2, 4).unbind()
            second.mul_(0)
            assert buffer[4:].tolist() == [0] * 4
            assert late.full(2).sum() == 8
        assert first.tolist() == [3] * 4


def test_the_source_of_a_broadcast_may_be_read(late, way):
    with way.block():
        t = way.wrap(late.mine())
        with late.held():
            dist.broadcast(t, 0, async_op=True)
            assert t.sum() == 4
        t.zero_()


def test_a_collective_waits_for_the_one_before_it(late, way):
    with way.block():
        t = way.wrap(late.mine())
        with late.held():
            dist.all_reduce(t, async_op=True)
        dist.all_reduce(t, async_op=True)
        dist.all_reduce(t)
        assert t.tolist() == [12] * 4


def test_backward_waits_for_a_saved_tensor(late, way):
    def gradient(way, early):
        weight = late.full(1).requires_grad_()
        with way.block():
            t = way.wrap(late.mine())
            loss = (weight * t).sum()
            with late.held():
                work = dist.all_reduce(t, async_op=True)
                if early:
                    loss.backward()
            if not early:
                loss.backward()
            work.wait()
        return weight.grad.tolist()

    assert late.device != "cpu" or gradient(BARE, early=True) == [1] * 4 or late.rank
    assert gradient(way, early=False) == [3] * 4


@pytest.mark.parametrize("around", [nullcontext, BaseTorchFunctionMode])
def test_hooks_may_start_collectives_and_read_them(late, around):
    weight = late.full(1).requires_grad_()
    seen = []

    def reduce(weight):
        with late.held():
            dist.all_reduce(weight.grad, async_op=True)
        seen.append(weight.grad.tolist())

    weight.register_post_accumulate_grad_hook(reduce)
    with around(), auto_wait():
        (weight * late.mine()).sum().backward()
    assert seen == [[3] * 4]


def test_ddp_trains_inside_the_block(late):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1).to(late.device)
    model.unused = torch.nn.Parameter(late.full(1))
    with auto_wait():
        ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        for _ in range(3):
            ddp(late.mine()).sum().backward()
        assert model.weight.grad.tolist() == [[4.5] * 4]


def test_a_futures_callback_may_use_the_tensor(late, way):
    with way.block():
        t = way.wrap(late.mine())
        with late.held():
            future = dist.all_reduce(t, async_op=True).get_future().then(lambda _: t * 2)
        assert t.tolist() == [3] * 4
        assert future.wait().tolist() == [6] * 4


def test_a_receive_from_anyone_names_its_source(late, way):
    if late.device != "cpu":
        pytest.skip("NCCL has no receive from any source")
    with way.block():
        t = way.wrap(late.mine())
        assert (dist.send(t, 0) or 1 if late.rank else dist.recv(t)) == 1
        assert t.tolist() == [2] * 4


def test_a_wait_that_times_out_leaves_the_collective_pending(late, way):
    if late.device != "cpu":
        pytest.skip("NCCL ends the process on a timeout")
    with way.block():
        t = way.wrap(late.mine())
        with late.held():
            work = dist.all_reduce(t, async_op=True)
            if late.rank == 0:
                assert not work.is_completed()
                with pytest.raises(RuntimeError, match="timed out"):
                    work.wait(timedelta(milliseconds=5))
        assert t.tolist() == work.result()[0].tolist() == [3] * 4
        assert work.wait()


@pytest.mark.parametrize("error", [None, ValueError])
def test_leaving_waits_for_what_was_started_inside(late, error):
    outer, inner = late.mine(), late.mine()
    with pytest.raises(error) if error else nullcontext(), auto_wait():
        with auto_wait(), late.held():
            dist.all_reduce(inner, async_op=True)
        with late.held():
            dist.all_reduce(outer, async_op=True)
            with auto_wait():
                pass
        if error:
            raise error
    assert outer.tolist() == inner.tolist() == [3] * 4
    assert ms.stack() == ()


def test_compiled_code_waits(late, way):
    double = torch.compile(lambda t: t * 2, backend="eager")
    for _ in range(2):
        with way.block():
            t = way.wrap(late.mine())
            with late.held():
                dist.all_reduce(t, async_op=True)
            assert double(t).tolist() == [6] * 4


def test_wrapping_twice_does_not_nest(late):
    wrapped = CommTensor(late.mine())
    with late.held():
        dist.all_reduce(CommTensor(wrapped), async_op=True)
    result = wrapped * 2
    assert type(result) is torch.Tensor and result.tolist() == [6] * 4


@pytest.mark.parametrize("tracing_mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("name", ["all_reduce", "reduce_scatter"])
def test_a_trace_has_the_wait_just_before_the_use(late, way, name, tracing_mode):
    def step(x):
        with way.block():
            t = way.wrap(x + 0)
            work = COLLECTIVES[name](late, t)
            other = x.sin()
            result = t * 2
            work.wait()
        return result, other

    traced = make_fx(step, tracing_mode=tracing_mode)(late.mine())
    traced.graph.eliminate_dead_code()
    traced.recompile()
    names = [node.name.rstrip("_0123456789") for node in traced.graph.nodes]
    assert names[names.index("sin") + 1 :][:2] == ["wait_for_collective", "mul"]
    time.sleep(DELAY * late.rank)
    assert traced(late.mine())[0].tolist() == [6] * 4


def test_a_trace_may_take_and_return_a_comm_tensor(late):
    def step(t):
        dist.all_reduce(t, async_op=True)
        return t[:2]

    example = CommTensor(late.mine())
    traced = make_fx(step)(example)
    assert example.tolist() == [3] * 4
    time.sleep(DELAY * late.rank)
    assert traced(late.full(5)).tolist() == [10] * 2


@pytest.fixture
def impatient_group(late):
    if late.device != "cpu":
        pytest.skip("NCCL ends the process on a failure")
    group = dist.new_group()
    group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=0.1))
    yield group
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.parametrize("noticed", [False, True])
def test_a_failure_is_raised_at_the_use(late, way, impatient_group, noticed):
    if late.rank == 0:
        with way.block():
            t = way.wrap(late.mine())
            work = dist.all_reduce(t, group=impatient_group, async_op=True)
            line = sys._getframe().f_lineno - 1
            while noticed and not work.is_completed():
                time.sleep(0.01)
            with pytest.raises(
                RuntimeError, match=rf"all_reduce, started at .*\.py:{line}, failed"
            ):
                t * 2
            t.zero_()
        with pytest.raises(RuntimeError, match="all_reduce"):
            work.wait()


@pytest.mark.parametrize("error", [None, KeyError])
def test_an_unused_failure_is_raised_on_leaving_and_hides_nothing(late, impatient_group, error):
    if late.rank == 0:
        with pytest.raises(error or RuntimeError, match="broadcast, started at"), auto_wait():
            dist.broadcast(late.mine(), 1, group=impatient_group, async_op=True)
            if error:
                raise error
        assert ms.stack() == ()


@pytest.mark.parametrize("name", ["all_reduce", "irecv", "reduce_scatter_tensor"])
def test_a_long_loop_holds_few_tensors(late, way, name, monkeypatch):
    monkeypatch.setattr(Transfer, "limit", 8)
    storages, most = [], 0
    with way.block():
        for _ in range(40):
            plain = late.mine()
            storages.append(weakref.ref(plain.untyped_storage()))
            COLLECTIVES[name](late, way.wrap(plain))
            most = max(most, sum(ref() is not None for ref in storages))
        del plain
    assert most <= 8 + 3  # gloo's two threads each keep their last work
    for transfer in list(ms.distributed._transfers.pending):
        transfer.wait()


def test_waiting_lets_go_of_the_tensor(late, way):
    with way.block():
        plain = late.mine()
        storage = weakref.ref(plain.untyped_storage())
        COLLECTIVES["irecv"](late, way.wrap(plain)).wait()
        del plain
        assert storage() is None


def test_the_limit_gives_way_rather_than_deadlock(late, monkeypatch):
    if late.device != "cpu":
        pytest.skip("NCCL needs such sends and receives batched")
    monkeypatch.setattr(Transfer, "limit", 4)
    monkeypatch.setattr(Transfer, "patience", 0.05)
    inbox = [late.full(-1) for _ in range(10)]
    with auto_wait():
        for tag, t in enumerate(inbox):
            dist.irecv(t, late.peer, tag=tag)
        for tag in range(10):
            dist.isend(late.full(tag), late.peer, tag=tag)
        assert [t[0].item() for t in inbox] == list(range(10))
