"""Which uses of a tensor wait under `auto_wait` and `CommTensor`, on real ranks."""

import copy
import io
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate
from torch.overrides import BaseTorchFunctionMode

import modestack as ms
from helpers.late_rank import BARE, COLLECTIVES, wait
from modestack.distributed import CommTensor, auto_wait

pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning"),
]


def stale_and_right(late, start, read):
    """What plain torch gives rank 0 before and after the wait."""
    out = late.mine()
    with late.held():
        works = start(late, out)
        stale = read(out) if late.is_certain else None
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
    "new_tensor": lambda t: torch.zeros(1, device=t.device).new_tensor(t).tolist(),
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
    if (name, late.device) == ("dlpack", "sim"):
        pytest.skip("DLPack cannot describe sim")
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
    [lambda t: t[4:].resize_(10_000), lambda t: torch.ones(10_000, out=t[4:4], device=t.device)],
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
@pytest.mark.parametrize("whose", ["ours", "torch's"])
@pytest.mark.parametrize("where", ["around forward", "around both", "in the function"])
def test_a_checkpoints_recompute_waits(late, where, whose, use_reentrant, request):
    def scaled(x):
        t = late.mine()
        with auto_wait() if where == "in the function" else nullcontext():
            with late.held():
                dist.all_reduce(t, async_op=True)
            return x * (t + 0)

    x = late.full(1).requires_grad_()
    if whose == "torch's":
        ms.install()
        request.addfinalizer(ms.uninstall)
    checkpoint = ms.checkpoint if whose == "ours" else torch.utils.checkpoint.checkpoint
    with auto_wait() if where == "around both" else nullcontext():
        with auto_wait() if where == "around forward" else nullcontext():
            y = checkpoint(scaled, x, use_reentrant=use_reentrant)
        y.sum().backward()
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
        lambda t: torch.zeros(4, out=t, device=t.device),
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

    assert not late.is_certain or gradient(BARE, early=True) == [1] * 4 or late.rank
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
    finds_unused = late.device != "sim"  # For that DDP pins memory from C++, which sim cannot.
    model.unused = torch.nn.Parameter(late.full(1), requires_grad=finds_unused)
    with auto_wait():
        ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=finds_unused)
        for _ in range(3):
            ddp(late.mine()).sum().backward()
        assert model.weight.grad.tolist() == [[4.5] * 4]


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
