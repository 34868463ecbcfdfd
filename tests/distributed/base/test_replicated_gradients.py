"""A plain tensor used in rank-local work gets the gradient that one process would give it."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from benchmarks.memory import LiveBytes
from modestack.distributed._base import grad_sync
from modestack.distributed._base.grad_sync import replicated, summed
from modestack.distributed._base.layout import Layout, from_local, to_local

pytestmark = pytest.mark.ranks(3)


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()
        for shape in shapes
    ]


class Work:
    """Layers over rows that are divided among the ranks, or with `mesh=None` in one process."""

    def __init__(self, mesh, rows=4):  # 4 rows leave the last of 3 ranks with none
        self.x, *self.params = leaves((rows, 3), (3, 3), (3,), (3, 3), (3,))
        self.groups, self.local = (), self.x
        if mesh is not None:
            layout = Layout.get(mesh, [Shard(0)], self.x.shape)
            self.groups, self.local = layout.all_groups, to_local(self.x, layout)

    def layer(self, x, weight, bias):
        weight, bias = replicated(self.groups, weight, bias)
        return (x @ weight + bias).tanh()

    def loss(self, layer=None):
        layer, (w1, b1, w2, b2) = layer or self.layer, self.params
        out = layer(layer(layer(self.local, w1, b1), w2, b2), w1, b2)
        return summed(self.groups, out.square().sum())

    def grads(self):
        return [tensor.grad for tensor in (self.x, *self.params)]


def backward(work):
    work.loss().backward()
    return work.grads()


def accumulated(work):
    loss = work.loss()
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    return work.grads()


def of_one_parameter(work):
    return torch.autograd.grad(work.loss(), work.params[2]), work.grads()


def hooked(work):
    seen = []
    work.params[0].register_hook(lambda grad: seen.append(grad.clone()) or grad.clamp(-0.1, 0.1))
    work.params[1].register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    return backward(work), sorted(seen, key=torch.numel)


def with_an_unused_parameter(work):
    weight, _ = replicated(work.groups, *work.params[:2])
    summed(work.groups, (work.local @ weight).sum()).backward()
    return work.grads()


def with_computed_weights(work):
    work.loss(lambda x, weight, bias: work.layer(x, weight / weight.norm(), bias)).backward()
    return work.grads()


def checkpointed(work, reentrant=False):
    work.loss(lambda *args: checkpoint(work.layer, *args, use_reentrant=reentrant)).backward()
    return work.grads()


def checkpointed_reentrantly(work):
    return checkpointed(work, reentrant=True)


def differentiated_three_times(work):
    value = work.loss()
    for _ in range(2):
        grads = torch.autograd.grad(value, [work.x, *work.params], create_graph=True)
        value = sum(grad.square().sum() for grad in grads)
    value.backward()
    return work.grads()


def after_a_failed_backward(work):
    def fail(grad):
        raise ZeroDivisionError

    loss = work.loss()
    hook = work.local.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    hook.remove()
    return torch.autograd.grad(loss, work.params)


@pytest.mark.parametrize(
    "program",
    [
        backward,
        accumulated,
        of_one_parameter,
        hooked,
        with_an_unused_parameter,
        with_computed_weights,
        checkpointed,
        checkpointed_reentrantly,
        differentiated_three_times,
        after_a_failed_backward,
    ],
)
def test_gradients_equal_one_process(ms_mesh, program):
    assert_close(program(Work(ms_mesh)), program(Work(None)))


def test_a_parameter_that_only_some_ranks_use_gets_its_gradient_everywhere(ms_mesh):
    used, sometimes = leaves((2,), (2,))
    a, b = replicated((ms_mesh.get_group(),), used, sometimes)
    (a + b if dist.get_rank() == 1 else a).sum().backward()
    assert used.grad.tolist() == [3, 3]
    assert sometimes.grad.tolist() == [1, 1]


@pytest.mark.parametrize(("limit", "messages"), [(2**20, 1), (150, 2)])
def test_gradients_are_summed_together_up_to_a_size(ms_mesh, monkeypatch, limit, messages):
    monkeypatch.setattr(grad_sync, "_BATCH_BYTES", limit)
    work, whole = Work(ms_mesh), Work(None)
    loss = work.loss()
    with torch.profiler.profile() as profile:
        grads = torch.autograd.grad(loss, work.params)
    assert sum(event.name == "c10d::allreduce_" for event in profile.events()) == messages
    assert_close(grads, torch.autograd.grad(whole.loss(), whole.params))


def test_a_large_gradient_is_in_memory_only_twice_while_it_is_summed(ms_mesh, monkeypatch):
    monkeypatch.setattr(grad_sync, "_BATCH_BYTES", 2**10)
    large, small = leaves((64, 64), (64,))
    weight, bias = replicated((ms_mesh.get_group(),), large, small)
    loss = (weight.T * 2 + bias).sum()
    with LiveBytes() as live:
        loss.backward()
    assert live.peak < 2.5 * large.nbytes
    assert_close(large.grad, torch.full_like(large, 2 * 3))
    assert_close(small.grad, torch.full_like(small, 64 * 3))


@pytest.mark.parametrize("arriving", [Shard(0), Shard(1), Replicate(), Partial()])
def test_a_gradient_in_another_placement_is_redistributed(ms_mesh, arriving):
    x, grad = leaves((4, 5), (4, 5))
    layout = Layout.get(ms_mesh, [Shard(1)], x.shape)
    if arriving.is_partial():
        placed = layout.placed([arriving]).wrap(grad.detach() / 3)
    else:
        placed = distribute_tensor(grad.detach(), ms_mesh, [arriving])
    from_local(to_local(x, layout) * 2, layout).backward(placed)
    assert_close(x.grad, grad * 2)
