"""Norms, linear layers, means and global pooling equal one process, and gather nothing."""

import random
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

from benchmarks.traffic import Traffic
from helpers.one_process import compare, randomized, whole
from helpers.ranks import DEVICE, grid, on_2_3_and_4_ranks, randn
from modestack.distributed import on_mesh, shard

NORMS = {
    "batch": lambda shape: nn.BatchNorm2d(shape[1]),
    "batch, eval": lambda shape: nn.BatchNorm2d(shape[1]).eval(),
    "batch, cumulative": lambda shape: nn.BatchNorm2d(shape[1], momentum=None),
    "batch, bare": lambda shape: nn.BatchNorm2d(shape[1], affine=False, track_running_stats=False),
    "instance": lambda shape: nn.InstanceNorm2d(shape[1]),
    "instance, tracked": lambda shape: nn.InstanceNorm2d(shape[1], 1e-5, 0.3, True, True),
    "instance, eval": lambda shape: nn.InstanceNorm2d(shape[1], 1e-5, 0.3, True, True).eval(),
    "group": lambda shape: nn.GroupNorm(2, shape[1]),
    "group, bare": lambda shape: nn.GroupNorm(1, shape[1], affine=False),
    "layer, last": lambda shape: nn.LayerNorm(shape[-1]),
    "layer, all": lambda shape: nn.LayerNorm(shape[1:], bias=False),
}

REDUCTIONS = {
    "mean": lambda x: x.mean(),
    "mean of dims": lambda x: x.mean([-2, -1]),
    "mean, keepdim": lambda x: torch.mean(x, dim=-1, keepdim=True),
    "mean, axis": lambda x: x.mean(axis=0),
    "sum": lambda x: x.sum((0, 3)),
    "average pool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "average pool, unbatched": lambda x: F.adaptive_avg_pool3d(x, (1, 1, 1)),
    "average pool, one dim": lambda x: F.adaptive_avg_pool2d(x, (None, 1)),
    "max pool": lambda x: F.adaptive_max_pool2d(x, 1),
    "max pool, indices": lambda x: F.adaptive_max_pool2d(x, (2, 1), return_indices=True),
    "max pool, ties": lambda x: F.adaptive_max_pool2d(x.clamp(max=0.5) + x - x.detach(), 1, True),
}


@on_2_3_and_4_ranks
@pytest.mark.parametrize("name", NORMS)
def test_norms_equal_one_process_and_stay_sharded(ms_mesh, ranks, name):
    for dim, shape in enumerate([(5, 4, 3, 2), (2, 6, 3, 3), (2, 4, 2, 3), (2, 4, 3, 7)]):
        norm = randomized(NORMS[name](shape))
        result, _ = compare(ms_mesh, norm, randn(*shape) * 3 + 5, dim, twice=dim == 3)
        assert result.placements == (Shard(dim),)


class BetweenTokens(nn.Module):
    """As in Segformer, the image or its gradient is a view of tokens, and so is channels-last."""

    def __init__(self, norm, is_view):
        super().__init__()
        self.norm, self.is_view = norm, is_view

    def forward(self, tokens):
        image = tokens.transpose(1, 2).unflatten(2, (2, 3))
        if self.is_view:
            return self.norm(image).contiguous()
        return self.norm(image.contiguous()).flatten(2).transpose(1, 2).contiguous()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_view", [True, False])
@pytest.mark.parametrize("name", ["batch", "batch, eval", "instance", "group"])
def test_a_rank_with_one_sample_in_either_memory_format(ms_mesh, name, is_view):
    model = BetweenTokens(randomized(NORMS[name]((2, 4))), is_view)
    compare(ms_mesh, model, randn(2, 6, 4), 0)


@on_2_3_and_4_ranks
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_equal_one_process(ms_mesh, ranks, name):
    for dim, shape in enumerate([(5, 2, 3, 2), (2, 2, 3, 3), (2, 3, 5, 3), (2, 2, 4, 2)]):
        compare(ms_mesh, REDUCTIONS[name], randn(*shape), dim, twice=dim == 2)


@on_2_3_and_4_ranks
@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("bias", [True, False])
def test_linear_keeps_an_uneven_shard(ms_mesh, ranks, dim, bias):
    layer = randomized(nn.Linear(4, 3, bias=bias))
    result, _ = compare(ms_mesh, layer, randn(5, 1, 7, 4), dim, twice=bias)
    assert result.placements == (Shard(dim),)
    result, _ = compare(ms_mesh, lambda x: x @ randn(4, 2), randn(5, 1, 7, 4), dim)
    assert result.placements == (Shard(dim),)


@on_2_3_and_4_ranks
def test_linear_contracts_a_sharded_dim(ms_mesh, ranks):
    compare(ms_mesh, randomized(nn.Linear(7, 3)), randn(2, 5, 7), -1)


@on_2_3_and_4_ranks
@pytest.mark.parametrize("name", [*(n for n in NORMS if "layer" not in n), "layer", "head"])
def test_traffic_does_not_grow_with_the_sharded_dim(ms_mesh, ranks, name):
    def sent(width):
        shape = (2, 4, 3, width)
        if name == "head":
            model = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
        elif name == "layer":
            model = nn.LayerNorm(shape[1:], elementwise_affine=False)
        else:
            model = NORMS[name](shape)
        return compare(ms_mesh, randomized(model), randn(*shape), -1)[1].bytes.total()

    assert 0 < sent(13) == sent(131) < 2000


@on_2_3_and_4_ranks
@pytest.mark.parametrize("name", ["mean", "mean of dims", "mean, keepdim", "sum", "max pool"])
def test_reductions_send_only_their_results(ms_mesh, ranks, name):
    def sent(width):
        return compare(ms_mesh, REDUCTIONS[name], randn(2, 2, 3, width), -1)[1].bytes.total()

    assert 0 < sent(13) == sent(131)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 12))]
)
def test_random_layers_on_a_grid_of_ranks(ms_mesh, seed):
    rng = random.Random(seed)
    shape = (rng.randint(1, 3), 2 * rng.randint(1, 3), rng.randint(2, 5), rng.randint(1, 6))
    dims = tuple(rng.choice([None, 0, 1, 2, 3]) for _ in range(2))
    for name in rng.sample(sorted(NORMS), 4):
        compare(grid(), randomized(NORMS[name](shape)), randn(*shape), dims)
    for name in rng.sample(sorted(REDUCTIONS), 4):
        compare(grid(), REDUCTIONS[name], randn(*shape), dims, strict=False)


@pytest.mark.ranks(2)
def test_batch_norm_without_spatial_dims_and_by_its_other_name(ms_mesh):
    compare(ms_mesh, randomized(nn.BatchNorm1d(3)), randn(5, 3), 0)
    compare(ms_mesh, randomized(nn.GroupNorm(2, 4)), randn(5, 4), 0)
    weight = randn(3)

    def positional(x):
        return torch.batch_norm(x, weight, None, None, None, True, 0.1, 1e-5, False)

    compare(ms_mesh, positional, randn(2, 3, 5), -1)


@pytest.mark.ranks(2)
def test_one_batch_norm_may_take_a_regular_tensor_and_then_a_sharded_one(ms_mesh):
    class Shared(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(randn(2, 3, 1, 1)) * super().forward(x)

    compare(ms_mesh, randomized(Shared(3)), randn(2, 3, 5, 4), 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sharded_buffers", [False, True])
def test_a_variance_beyond_float16_does_not_spoil_the_running_one(ms_mesh, sharded_buffers):
    x = (randn(2, 3, 5, 4) * 400).half()
    expected = [torch.ones(3), torch.tensor([1, 1, inf])]
    buffers = [t.half() for t in expected]
    F.batch_norm(x.float(), *expected, training=True)
    with on_mesh(ms_mesh):
        buffers = [shard(t, 0) for t in buffers] if sharded_buffers else buffers
        F.batch_norm(shard(x, 2), *buffers, training=True)
    assert_close([whole(t) for t in buffers], [t.half() for t in expected])


@pytest.mark.ranks(2)
def test_statistics_survive_a_large_offset(ms_mesh):
    x = randn(4, 2, 9).float() + 1000
    with on_mesh(ms_mesh):
        result = F.batch_norm(shard(x, -1), None, None, training=True)
    expected = F.batch_norm(x.double(), None, None, training=True)
    assert_close(whole(result).double(), expected, atol=1e-3, rtol=0)


@pytest.mark.ranks(2)
def test_norms_keep_no_more_for_backward_than_their_input(ms_mesh):
    kept = {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    x = randn(4, 4, 16, 64)
    for name in ("batch", "group", "instance"):
        kept.clear()
        with on_mesh(ms_mesh), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            result = randomized(NORMS[name](x.shape))(shard(x, -1).requires_grad_())
        assert result.requires_grad
        assert sum(kept.values()) < 0.55 * x.nbytes


@pytest.mark.ranks(2)
def test_a_nan_on_either_rank_is_the_maximum(ms_mesh):
    x = randn(1, 2, 2, 4)
    x[0, 0, 0, 0] = x[0, 1, 1, 3] = torch.nan
    with on_mesh(ms_mesh, strict=True):
        sharded = shard(x, -1)
        results = [F.adaptive_max_pool2d(sharded, 1), sharded.amax((2, 3)), sharded.amin((2, 3))]
    for result in results:
        assert result.placements == (Replicate(),)
        assert result.to_local().isnan().all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [*NORMS, "linear"])
def test_autocast_gives_the_dtypes_and_values_of_one_process(ms_mesh, name):
    x = randn(2, 4, 5, 6).bfloat16()
    layer = randomized(nn.Linear(6, 3) if name == "linear" else NORMS[name](x.shape)).float()

    def run(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            result = layer(x.requires_grad_())
        return result, *torch.autograd.grad(result.float().sin().sum(), [x, *layer.parameters()])

    expected = run(x.clone())
    with on_mesh(ms_mesh, strict=True):
        actual = run(shard(x, 2))
    for got, wanted in zip(actual, expected, strict=True):
        assert_close(whole(got), wanted, atol=0.05 * wanted.abs().max().item(), rtol=0)


BAD_CALLS = {
    "batch norm, channels": lambda x: F.batch_norm(x, randn(3), randn(3), training=True),
    "batch norm, no statistics": lambda x: F.batch_norm(x, None, None),
    "batch norm, dtype": lambda x: F.batch_norm(x.float(), None, None, randn(4), training=True),
    "group norm, groups": lambda x: F.group_norm(x, 3),
    "instance norm, weight": lambda x: F.instance_norm(x, weight=randn(1)),
    "layer norm, shape": lambda x: F.layer_norm(x, (1,)),
    "linear, features": lambda x: F.linear(x.transpose(1, 2), randn(3, 5)),
    "linear, sharded features": lambda x: F.linear(x, randn(3, 1)),
    "mean, dim": lambda x: x.mean(3),
    "mean, integers": lambda x: x.long().mean(),
    "pool, size": lambda x: F.adaptive_avg_pool2d(x, (1, 1, 1)),
    "loss, target": lambda x: F.cross_entropy(x, torch.zeros(3, 1, dtype=torch.int64)),
    "loss, label": lambda x: F.cross_entropy(x, torch.tensor([[0, 0], [0, 0], [0, 4]])),
    "loss, reduction": lambda x: F.nll_loss(x, torch.zeros(3, 2).long(), reduction="all"),
    "add, broadcast": lambda x: x + randn(5),
    "cat, sizes": lambda x: torch.cat([x, randn(3, 4, 1)]),
    "view, size": lambda x: x.view(5, -1),
    "index, range": lambda x: x[..., 2],
    "no rule, argument": lambda x: x.unfold(-1, 3, 1),
    "no rule, shape": lambda x: torch.linalg.inv(x),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_arguments_raise_on_every_rank_before_any_message(ms_mesh, name):
    if name == "loss, label" and DEVICE != "cpu":
        pytest.skip("a bad label ends the process on an accelerator")
    x = randn(3, 4, 2)  # the last rank's shard is empty
    with pytest.raises((RuntimeError, ValueError, IndexError)) as expected:
        BAD_CALLS[name](x)
    with Traffic() as traffic, on_mesh(ms_mesh), pytest.raises(expected.type):
        BAD_CALLS[name](shard(x, -1))
    assert not traffic.messages


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "row", [[1, -inf, 2, 3, 4], [inf, 1, 2, 3, nan], [nan, 1, 2, nan, inf], [nan, 1, 2, 3, inf]]
)
def test_pooling_treats_infinities_and_nan_as_one_process_does(ms_mesh, row):
    def pools(x):
        return F.adaptive_avg_pool1d(x, 3), *F.adaptive_max_pool1d(x, 1, return_indices=True)

    x = torch.tensor([[row]])
    with on_mesh(ms_mesh, strict=True):
        results = pools(shard(x, 2))
    assert_close([whole(result) for result in results], pools(x), equal_nan=True)
