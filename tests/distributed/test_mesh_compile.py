"""`torch.compile` under `on_mesh`: what is one graph, and that every result is one process's."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import modestack as ms
from helpers.one_process import randomized, whole
from helpers.ranks import DEVICE, grid, randn
from modestack.distributed import on_mesh, report, shard

pytestmark = pytest.mark.ranks(2)
TOKENS, IMAGES = randn(2, 7, 4), randn(2, 2, 9, 6)


@pytest.fixture(autouse=True)
def _no_graphs_of_other_tests():
    torch.compiler.reset()


def graphs_of(mesh, model, inputs, dim, backend="aot_eager", twice=False, **options):
    """Compares a step on each input with one process. Returns how many graphs were compiled."""
    model = randomized(model)
    reference, counter = copy.deepcopy(model), CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, **options)

    def backward(out, x):
        seed = randn(*out.shape, seed=3)
        if twice:
            out = torch.autograd.grad(out, x, seed, create_graph=True)[0]
            seed = randn(*out.shape, seed=4)
        out.backward(seed)

    for x in inputs:
        plain = x.clone().requires_grad_()
        backward(expected := reference(plain), plain)
        with on_mesh(mesh):
            sharded = shard(x, dim).requires_grad_()
            out = compiled(sharded)
        backward(out, sharded)
        assert_close((whole(out), whole(sharded.grad)), (expected, plain.grad))
        for mine, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert not isinstance(mine.grad, DTensor)
            assert_close(mine.grad, theirs.grad)
    return counter.frame_count


def mlp():
    return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4))


class Block(nn.Module):
    """Attention over an unsharded dim, with a table of positions and writes in place."""

    def __init__(self):
        super().__init__()
        self.position, self.qkv = nn.Parameter(torch.zeros(7, 1)), nn.Linear(4, 16)
        self.drop = nn.Dropout(0.0)

    def forward(self, x):
        x = x + self.position
        q, k, v, _ = (t.unflatten(-1, (2, 2)) for t in self.qkv(x).chunk(4, -1))
        mixed = F.scaled_dot_product_attention(q, k, v) + (q @ k.transpose(-1, -2)).softmax(-1) @ v
        y = self.drop(mixed.reshape(x.shape)) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1)
        y += x
        y = F.silu(y, inplace=True)
        return torch.cat([1 - y[..., 2:], y[:, :, 0, None] / 2], -1)


def convolutions():
    return nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(3, 2, 3, stride=2, padding=1, bias=False),
        nn.Tanh(),
        nn.Conv2d(2, 2, 3, padding="same", dilation=2),
    )


class Then(nn.Module):
    def __init__(self, first, function):
        super().__init__()
        self.first, self.function = first, function

    def forward(self, x):
        return self.function(self.first(x))


def test_a_feed_forward_block_is_one_graph_for_every_step(ms_mesh):
    assert graphs_of(ms_mesh, mlp(), [TOKENS, TOKENS.sin()], 1, fullgraph=True) == 1


def test_ranks_recompile_together_though_only_one_has_a_shard_of_another_size(ms_mesh):
    inputs = [randn(2, length, 4) for length in (7, 8)]
    assert graphs_of(ms_mesh, nn.Linear(4, 4), inputs, 1, "eager", dynamic=False) == 2


@pytest.mark.slow
def test_a_report_on_one_rank_alone_changes_no_ranks_messages(ms_mesh):
    found, reports = report(), ms_mesh.get_local_rank() == 0
    with found if reports else contextlib.nullcontext():
        assert graphs_of(ms_mesh, mlp(), [TOKENS], 1) == 1
    # Each of the three layers sums its own gradients.
    assert sum(row.count for row in found.rows if row.kind == "all_reduce") == 3 * reports


@pytest.mark.slow
def test_pointwise_calls_views_and_attention_along_other_dims_are_one_graph(ms_mesh):
    assert graphs_of(ms_mesh, Block(), [TOKENS], 1, fullgraph=True) == 1


def test_a_convolution_stack_and_its_mean_are_one_graph_if_that_is_asked_for(ms_mesh):
    model = Then(convolutions(), lambda y: y.square().mean())
    assert graphs_of(ms_mesh, model, [IMAGES, IMAGES.sin()], 2, fullgraph=True) == 1


@pytest.mark.slow
def test_a_graph_that_runs_as_it_is_has_a_double_backward(ms_mesh):
    graphs_of(ms_mesh, mlp(), [TOKENS], 1, "eager", twice=True, fullgraph=True)
    graphs_of(ms_mesh, convolutions(), [IMAGES], 2, "eager", twice=True, fullgraph=True)


class Centre(torch.autograd.Function):
    """DTensor alone would refuse its backward."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(1, keepdim=True) + torch.ones(4, device=grad.device)


def with_a_write_to_a_view(x):
    y = x * 2
    y[:, 2:5].mul_(3)
    y[..., 0].add_(1)
    return y.tanh()


def with_views_that_outlast_a_graph(x):
    y = x.tanh() * 2
    first, second = y[..., 0], y.unflatten(-1, (2, 2))[..., 1]
    _, piece = (x * 3).chunk(2, -1)
    with torch.no_grad():
        constant = x.detach()[..., 1:3]
    torch._dynamo.graph_break()
    first.mul_(3)
    return (y[..., :2] + second * constant + piece).tanh()


def with_a_transpose_that_outlasts_a_graph(x):
    y = x.tanh() * 2
    keys = y.mT
    scores = y @ keys
    return scores.tanh() @ y + x.mT[0].mT


BREAKING = {
    "a transpose": with_a_transpose_that_outlasts_a_graph,
    "torch.embedding": lambda x: torch.embedding(TOKENS[0], (x[..., 0] > 0).long()) * x,
    "views that outlast a graph": with_views_that_outlast_a_graph,
    "messages": lambda x: (x - x.mean(1, keepdim=True)).softmax(1).cumsum(1).tanh(),
    "a bias for each row": lambda x: F.linear(x, TOKENS[0, :4], TOKENS[1]).tanh(),
    "a user's function": lambda x: Centre.apply(x).tanh(),
    "a write to a view": with_a_write_to_a_view,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BREAKING)
def test_any_other_call_runs_between_graphs(ms_mesh, name):
    assert graphs_of(ms_mesh, Then(nn.Linear(4, 4), BREAKING[name]), [TOKENS], 1) >= 2


@pytest.mark.slow
def test_a_mode_below_still_sees_each_call(ms_mesh):
    class Doubles(ms.Mode):
        @ms.handles(F.gelu)
        def double(self, call):
            return call.proceed() * 2

    with Doubles():
        graphs_of(ms_mesh, Then(nn.Linear(4, 4), F.gelu), [TOKENS], 1, "eager")


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_may_change_and_leave_a_shard_empty(ms_mesh, dynamic):
    inputs = [randn(2, length, 4) for length in (7, 10, 5, 2, 1, 7)]
    assert graphs_of(ms_mesh, mlp(), inputs, 1, dynamic=dynamic) >= 4


@pytest.mark.slow
def test_a_second_size_makes_no_symbols_of_a_view_or_its_base(ms_mesh):
    """Dynamo failed to guard on them in the attention of a Qwen2 layer."""

    def heads(x):
        x = x.unflatten(-1, (2, 2)).transpose(1, 2)
        torch._dynamo.graph_break()
        return x.tanh()

    def backend(module, inputs):
        assert all(isinstance(each, torch.Tensor) for each in inputs)
        return module.forward

    inputs = [randn(2, length, 4) for length in (7, 10)]
    assert graphs_of(ms_mesh, Then(nn.Linear(4, 4), heads), inputs, 1, backend) >= 4


@pytest.mark.slow
def test_a_checkpoint_and_autocast_inside_a_graph(ms_mesh):
    class Checkpointed(Then):
        def forward(self, x):
            return self.function(ms.checkpoint(self.first, x))

    graphs_of(ms_mesh, Checkpointed(mlp(), torch.sin), [TOKENS], 1)
    model, x = mlp().to(DEVICE), TOKENS.float()
    found = []
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        with on_mesh(ms_mesh), torch.autocast(DEVICE, torch.bfloat16):
            out = run(shard(x, 1))
        found.append(
            [whole(out), *torch.autograd.grad(out, model.parameters(), torch.ones_like(x))]
        )
    assert_close(*found, atol=0.05, rtol=0.05)


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_a_mesh_of_two_dims(ms_mesh):
    assert graphs_of(grid(), Block(), [TOKENS], (0, 1), fullgraph=True) == 1
    assert graphs_of(grid(), convolutions(), [IMAGES], (2, 3), fullgraph=True) == 1


@pytest.mark.slow
@pytest.mark.skipif(DEVICE not in ("cpu", "cuda"), reason="inductor has no code for this device")
def test_inductor(ms_mesh):
    assert graphs_of(ms_mesh, mlp(), [TOKENS, TOKENS.sin()], 1, "inductor", fullgraph=True) == 1
    assert graphs_of(ms_mesh, convolutions(), [IMAGES], 2, "inductor", fullgraph=True) == 1


class BetweenTokens(nn.Sequential):
    def forward(self, tokens):
        image = super().forward(tokens.transpose(1, 2).unflatten(2, (2, 3)))
        return image.flatten(2).transpose(1, 2).contiguous().flatten(1)


@pytest.mark.parametrize("layer", [nn.GroupNorm(2, 4), nn.MaxPool2d(3, 1, 1)], ids=["norm", "pool"])
def test_one_channels_last_sample_on_each_rank(ms_mesh, layer):
    assert graphs_of(ms_mesh, BetweenTokens(layer), [randn(2, 6, 4)], 0, fullgraph=True) == 1


class Contiguous(nn.Module):
    def forward(self, x):
        return x.contiguous()


def test_batch_norm_is_left_out_of_the_graph_for_one_sample_on_each_rank(ms_mesh):
    model = BetweenTokens(Contiguous(), nn.BatchNorm2d(4).eval())
    assert graphs_of(ms_mesh, copy.deepcopy(model), [randn(4, 6, 4)], 0, fullgraph=True) == 1
    graphs_of(ms_mesh, model, [randn(2, 6, 4)], 0)
