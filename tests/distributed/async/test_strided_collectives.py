"""A collective on tensors with any strides gives what it gives on contiguous ones."""

from contextlib import nullcontext, suppress

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

from helpers.late_rank import BARE, WAYS, Way, wait
from modestack.distributed import CommTensor, auto_wait
from modestack.distributed._async.pending import pending

pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning"),
]

# Each gives a base filled with -1, and a view of it with the given shape of four dims.
LAYOUTS = {
    "contiguous": lambda new, shape: (base := new(shape), base),
    "column": lambda new, shape: (base := new((*shape, 3)), base[..., 1]),
    "narrowed": lambda new, shape: (base := new((*shape[:3], 5)), base[..., 1 : 1 + shape[3]]),
    "transposed": lambda new, shape: (base := new(shape[::-1]), base.permute(3, 2, 1, 0)),
    "channels_last": lambda new, shape: (
        base := new(shape).contiguous(memory_format=torch.channels_last),
        base,
    ),
    "negated": lambda new, shape: (base := new(shape), torch._neg_view(base)),
    "negated column": lambda new, shape: (base := new((*shape, 3)), torch._neg_view(base[..., 1])),
}


def send_and_receive(make, rank, async_op):
    if rank:
        return dist.isend(make(), 0) if async_op else dist.send(make(), 0)
    return dist.irecv(make(), 1) if async_op else dist.recv(make(), 1) and None


def batch(make, rank, async_op):
    ops = [dist.P2POp(op, make(), 1 - rank) for op in (dist.isend, dist.irecv)]
    works = dist.batch_isend_irecv(ops)
    return works if async_op else wait(works)


# Each takes a function that makes the next tensor, with so many times the usual rows.
CALLS = {
    "all_reduce": lambda t, rank, **k: dist.all_reduce(t(), **k),
    "broadcast": lambda t, rank, **k: dist.broadcast(t(), 1, **k),
    "reduce": lambda t, rank, **k: dist.reduce(t(), 0, **k),
    "all_gather": lambda t, rank, **k: dist.all_gather([t(), t()], t(), **k),
    "all_gather_into_tensor": lambda t, rank, **k: dist.all_gather_into_tensor(t(2), t(), **k),
    "gather": lambda t, rank, **k: dist.gather(t(), None if rank else [t(), t()], 0, **k),
    "scatter": lambda t, rank, **k: dist.scatter(t(), [t(), t()] if rank else None, 1, **k),
    "reduce_scatter": lambda t, rank, **k: dist.reduce_scatter(t(), [t(), t()], **k),
    "reduce_scatter_tensor": lambda t, rank, **k: dist.reduce_scatter_tensor(t(), t(2), **k),
    "all_to_all_single": lambda t, rank, **k: dist.all_to_all_single(t(), t(), **k),
    "send": send_and_receive,
    "batch_isend_irecv": batch,
}


def outcome(late, way, name, layout, async_op):
    """The values of the call's tensors afterwards. What lies between them must stay as it was."""
    made = []

    def make(times=1):
        shape = (2 * times, 3, 2, 2)
        base, view = LAYOUTS[layout](lambda s: torch.full(s, -1.0, device=late.device), shape)
        values = torch.arange(view.numel(), device=late.device).view(shape)
        view.copy_(values * (late.rank + 1) + 100 * len(made) + 2)  # Negated, none is -1.
        made.append((base, way.wrap(view)))
        return made[-1][1]

    with way.block():
        works = CALLS[name](make, late.rank, async_op=async_op)
        if way is BARE and async_op:
            wait(works)
        values = [view.tolist() for _, view in made]
        if async_op and way is not BARE:
            wait(works)
    assert all((base == -1).sum() == base.numel() - view.numel() for base, view in made)
    return None if name == "reduce" and late.rank else values  # Gloo leaves partial sums there.


@pytest.mark.parametrize("name", CALLS)
def test_each_collective_on_each_layout(late, way, name):
    right = outcome(late, BARE, name, "contiguous", async_op=False)
    pairs = [("column",) * 2, ("narrowed", "transposed"), ("contiguous", "channels_last")]
    pairs += [("negated", "negated column")]
    for layouts in pairs:
        for async_op in (False, True):
            assert outcome(late, way, name, layouts[late.rank], async_op) == right, layouts


@pytest.mark.parametrize("name", ["all_gather", "all_gather_into_tensor", "batch_isend_irecv"])
def test_nested_blocks_and_a_mix_of_plain_and_wrapped_tensors(late, name):
    right = outcome(late, BARE, name, "contiguous", async_op=False)
    for async_op in (False, True):
        with auto_wait():
            assert outcome(late, WAYS["auto_wait"], name, "column", async_op) == right
        for wraps in ([CommTensor, torch.detach] * 2, [torch.detach, CommTensor] * 2):
            mixed = Way(auto_wait, lambda t, wraps=wraps: wraps.pop()(t))
            assert outcome(late, mixed, name, "column", async_op) == right


def test_the_backend_alone_is_wrong_or_refuses(late):
    right = outcome(late, BARE, "all_to_all_single", "contiguous", async_op=False)
    with suppress(ValueError, RuntimeError):
        assert outcome(late, BARE, "all_to_all_single", "transposed", async_op=False) != right


def column(late):
    return late.mine(8).view(4, 2)[:, 0]


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode])
def test_views_of_a_conjugate(late, way, context, async_op):
    with context(), way.block():
        z = late.mine() * (1 + 1j)
        dist.all_reduce(t := way.wrap(z.conj().imag), async_op=async_op)
        assert t.tolist() == [-3] * 4
        assert z.tolist() == [late.rank + 1 + 3j] * 4


def test_a_conjugate_given_to_a_groups_own_method(late, way):
    if late.device != "cpu":
        pytest.skip("NCCL has no complex type")
    with way.block():
        z = late.mine() * (1 + 1j)
        t = way.wrap(z.conj() if late.rank == 0 else z)
        (dist.group.WORLD.send if late.rank else dist.group.WORLD.recv)([t], late.peer, 0).wait()
        assert (t + 0).tolist() == [2 + 2j] * 4


def test_an_unguarded_negated_view_is_still_resolved(late):
    with auto_wait():
        out = late.full(0, 8)
    dist.all_gather_into_tensor(out, (late.mine() * 1j).conj().imag)
    assert out.tolist() == [-1] * 4 + [-2] * 4


def test_a_wait_on_another_stream_keeps_what_is_only_read_from_reuse(late, way):
    if late.device == "cpu":
        pytest.skip("it needs streams")
    with way.block():
        out = way.wrap(late.full(0, 8))
        dist.all_gather_into_tensor(out, way.wrap(column(late)), async_op=True)
        if late.device == "sim":  # It has one stream, so we say that the call was on another.
            for collective in pending.all():
                collective._started_on = torch.Stream("cpu")
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            with torch.Stream(late.device):
                assert out.tolist() == [1] * 4 + [2] * 4
    recorded = [e.input_shapes[0] for e in profile.events() if e.name == "aten::record_stream"]
    assert [4] in recorded


def test_an_expanded_tensor_may_be_sent(late, way):
    with way.block():
        t = way.wrap(late.mine(1).expand(4) if late.rank else late.mine())
        dist.broadcast(t, 1, async_op=True).wait()
        assert t.tolist() == [2] * 4


def test_the_handle_and_its_future_give_the_callers_tensor(late, way):
    with way.block():
        plain = column(late)
        with late.held():
            work = dist.all_reduce(way.wrap(plain), async_op=True)
            future = work.get_future().then(lambda done: done.value()[0] * 2)
        assert future.wait().tolist() == [6] * 4
        assert work.result()[0].data_ptr() == plain.data_ptr()
    assert plain.tolist() == [3] * 4


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("name", ["all_reduce", "all_gather"])
def test_autograd_takes_it_for_any_other_collective(late, way, name, async_op):
    weight, t = late.full(1).requires_grad_(), column(late).detach().requires_grad_()
    with way.block():
        loss, guarded = (weight * t).sum(), way.wrap(t)
        if name == "all_reduce":
            work = dist.all_reduce(guarded, async_op=async_op)
        else:
            work = dist.all_gather([guarded, late.mine()], late.full(3), async_op=async_op)
        assert not async_op or work.wait()
        loss.backward()
    assert weight.grad.tolist() == [3] * 4


def test_one_started_in_inference_mode_may_end_outside_it(late, way):
    with way.block():
        with torch.inference_mode(), late.held():
            dist.all_reduce(t := way.wrap(column(late)), async_op=True)
        assert t.tolist() == [3] * 4


@pytest.mark.parametrize("tracing_mode", ["real", "fake", "symbolic"])
def test_a_trace_has_the_copies(late, way, tracing_mode):
    def step(x):
        with way.block():
            x = x.clone()
            t = way.wrap(x[:, 0])
            dist.all_reduce(t, async_op=True)
            t.mul_(2)
            return x

    table = torch.arange(8.0, device=late.device).view(4, 2)
    traced = make_fx(step, tracing_mode=tracing_mode)(table)
    assert traced(table).tolist() == [[0, 1], [8, 3], [16, 5], [24, 7]]
