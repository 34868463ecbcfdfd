"""Pooling, padding and resampling of sharded tensors, and `halo` and `shard` themselves."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import modestack as ms
from benchmarks.traffic import Traffic
from helpers.ranks import grid, on_2_3_and_4_ranks
from helpers.spatial_checks import assert_same, check, check_or_refuse, part, randn
from modestack.distributed import halo, on_mesh, shard

aten = torch.ops.aten
X = randn(2, 3, 6, 13)

OPS = {
    "overlapping max": nn.MaxPool2d(3, 2, 1),
    "max with indices": nn.MaxPool2d(3, 2, 1, ceil_mode=True, return_indices=True),
    "average": nn.AvgPool2d(2),
    "average, ceil": nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    "average without padding": nn.AvgPool2d(4, 3, 2, ceil_mode=True, count_include_pad=False),
    "power average": nn.LPPool2d(2, 3, 2),
    "adaptive average": nn.AdaptiveAvgPool2d((None, 5)),
    "adaptive max": nn.AdaptiveMaxPool2d((4, 5)),
    "zeros": nn.ZeroPad2d((3, 1, 0, 2)),
    "constant, cropping": nn.ConstantPad2d((-4, 9, 1, -1), 2.5),
    "reflect": nn.ReflectionPad2d((7, 2, 1, 0)),
    "replicate": nn.ReplicationPad2d((1, 20, 0, 2)),
    "circular": nn.CircularPad2d((13, 2, 1, 1)),
    "nearest": nn.UpsamplingNearest2d(scale_factor=2),
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "bilinear, corners": nn.UpsamplingBilinear2d(size=(9, 20)),
}


@on_2_3_and_4_ranks
@pytest.mark.parametrize("op", OPS)
def test_modules_equal_one_process(ms_mesh, ranks, op):
    check(ms_mesh, -1, OPS[op], X, slack=13 * (op == "circular"))


SPELLINGS = {
    "torch.max_pool2d": lambda x: torch.max_pool2d(x, [3]),
    "aten.max_pool2d": lambda x: aten.max_pool2d.default(x, [3, 3], [2, 2]),
    "aten.max_pool2d_with_indices": lambda x: aten.max_pool2d_with_indices(x, [3, 3], [1, 2]),
    "aten.avg_pool2d": lambda x: aten.avg_pool2d.default(x, [3, 3], [], [1, 1]),
    "aten.pad": lambda x: aten.pad(x, [1, 2]),
    "constant_pad_nd": lambda x: torch.constant_pad_nd(x, [1, 2, 0, 0, 1, 1], 3),
    "aten.reflection_pad2d": lambda x: aten.reflection_pad2d(x, [1, 2, 0, 1]),
    "aten.replication_pad2d": lambda x: aten.replication_pad2d.default(x, [1, 2, 0, 1]),
    "aten.upsample_nearest2d": lambda x: aten.upsample_nearest2d(x, [7, 20]),
    "aten.upsample, factors": lambda x: aten.upsample_nearest2d.vec(x, None, [2.0, 2.0]),
    "aten.upsample, size": lambda x: aten.upsample_bilinear2d.vec(x, [7, 20], True, None),
    "aten.upsample, scales": lambda x: aten.upsample_bilinear2d(x, [9, 19], False, 1.5, 1.5),
    "aten.upsample, keywords": lambda x: aten.upsample_bicubic2d.default(
        x, output_size=[12, 26], align_corners=False, scales_h=2.0, scales_w=2.0
    ),
    "aten.upsample, exact": lambda x: aten._upsample_nearest_exact2d(x, [7, 20]),
    "aten.upsample, antialias": lambda x: aten._upsample_bilinear2d_aa(x, [4, 7], False),
    "aten.upsample_linear1d": lambda x: aten.upsample_linear1d(x[0], [20], False)[None],
    "aten.upsample_trilinear3d": lambda x: aten.upsample_trilinear3d(x[None], [2, 7, 20], True)[0],
    "keywords": lambda x: F.avg_pool2d(kernel_size=3, input=x, stride=1),
    "sizes in tensors": lambda x: F.interpolate(x, [torch.tensor(5), torch.tensor(20)]),
    "other sizes in tensors": lambda x: F.interpolate(x, [torch.tensor(5), torch.tensor(9)]),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_equals_one_process(ms_mesh, spelling):
    check(ms_mesh, -1, SPELLINGS[spelling], X, slack=0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("value", [-torch.inf, torch.nan, 0.0])
def test_max_pooling_breaks_ties_as_torch_does(ms_mesh, value):
    check(ms_mesh, -1, OPS["max with indices"], torch.full_like(X, value), twice=False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("nearest", torch.uint8),
        ("overlapping max", torch.int64),
        ("zeros", torch.bool),
        ("circular", torch.complex64),
        ("bilinear", torch.bfloat16),
        ("bilinear, corners", torch.float32),
        ("adaptive average", torch.float16),
    ],
    ids=str,
)
def test_other_dtypes_equal_one_process(ms_mesh, op, dtype):
    x = (X.abs() * 2).to(dtype)
    with on_mesh(ms_mesh, strict=True):
        out = OPS[op](shard(x, -1))
    assert_same(out, OPS[op](x))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "op", [partial(F.pad, pad=(0, 0)), partial(F.pad, pad=(0, -1)), nn.Upsample(scale_factor=1)]
)
def test_a_result_does_not_share_memory_with_the_input(ms_mesh, op):
    with on_mesh(ms_mesh):
        x = shard(X, -1)
        op(x).zero_()
    assert_same(x, X)


MISTAKES = {
    "kernel too large": lambda x: F.max_pool2d(x, (2, 14)),
    "padding too large": lambda x: F.avg_pool2d(x, 3, padding=2),
    "no divisor": lambda x: F.avg_pool2d(x, 3, divisor_override=0),
    "pooling booleans": lambda x: F.avg_pool2d(x > 0, 3, 1),
    "reflecting too far": lambda x: F.pad(x, (13, 0, 0, 0), "reflect"),
    "wrapping twice": lambda x: F.pad(x, (14, 0, 0, 0), "circular"),
    "cropping too much": lambda x: F.pad(x, (-7, -7)),
    "odd padding": lambda x: F.pad(x, (1, 1, 1)),
    "too many dims": lambda x: F.pad(x, (1,) * 10),
    "unknown padding": lambda x: F.pad(x, (1, 1, 1, 1), "mirror"),
    "a value to reflect": lambda x: F.pad(x, (1, 1, 1, 1), "reflect", 1.0),
    "an operator of other dims": lambda x: aten.upsample_nearest1d(x, [4]),
    "no size": lambda x: F.interpolate(x),
    "an empty size": lambda x: F.interpolate(x, (3, 0)),
    "the wrong mode": lambda x: F.interpolate(x, 4, mode="trilinear"),
    "corners of nearest": lambda x: F.interpolate(x, 4, align_corners=True),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_on_every_rank_before_any_message(ms_mesh, mistake):
    for dim in (-1, 0):
        assert not check_or_refuse(ms_mesh, dim, MISTAKES[mistake], X)


@on_2_3_and_4_ranks
@pytest.mark.parametrize(
    ("size", "before", "after"), [(12, 1, 1), (7, 0, 2), (5, 6, 3), (2, 1, 1), (6, 0, 0)]
)
def test_a_halo_is_a_slice_of_the_zero_padded_whole(ms_mesh, ranks, size, before, after):
    x = randn(2, size, 3).requires_grad_()
    chunk = -(-size // ranks)
    padded = F.pad(x, (0, 0, before, after))
    windows = [
        padded[:, min(rank * chunk, size) : min((rank + 1) * chunk, size) + before + after]
        for rank in range(ranks)
    ]
    with on_mesh(ms_mesh):
        sharded = shard(x, 1)
    window = halo(sharded, -2, before, after)
    assert_close(window, windows[dist.get_rank()])

    def derivatives(value):
        (first,) = torch.autograd.grad(value, x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)

    assert_close(derivatives(window.pow(3).sum()), derivatives(torch.cat(windows, 1).pow(3).sum()))


@pytest.mark.ranks(2)
def test_a_halo_along_an_unsharded_dim_is_padding(ms_mesh):
    with on_mesh(ms_mesh), Traffic() as traffic:
        x = shard(X, -1)
        assert_close(halo(x, 2, 1, 2), F.pad(part(X, x), (0, 0, 1, 2)))
    assert not traffic.messages


class Differences(ms.Mode):
    """A user's own stencil: each element minus the one before, with a zero before the first."""

    @ms.handles(torch.diff)
    def diff(self, call):
        x = call["input"]
        out = halo(x, -1, 1, 0).diff()
        return DTensor.from_local(
            out, x.device_mesh, x.placements, shape=x.shape, stride=x.stride()
        )


@pytest.mark.ranks(3)
def test_a_user_adds_a_handler_with_halo(ms_mesh):
    def fn(x):
        with Differences() if isinstance(x, DTensor) else ms.use():
            return torch.diff(x, prepend=torch.zeros(2, 3, 6, 1, dtype=x.dtype))

    check(ms_mesh, -1, fn, X, twice=False, slack=0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dims", [(0, 1), (1, 1), (None, -1), (None, None)], ids=str)
def test_shard_divides_as_dtensor_does_and_sends_nothing(dims):
    x = randn(1, 5, 3)
    with on_mesh(grid()), Traffic() as traffic:
        sharded = shard(x, dims)
    placements = tuple(Replicate() if dim is None else Shard(dim % 3) for dim in dims)
    assert sharded.placements == placements
    assert_close(sharded.to_local(), distribute_tensor(x, grid(), placements).to_local())
    assert sharded.to_local().untyped_storage().nbytes() == sharded.to_local().nbytes
    assert not traffic.messages


@pytest.mark.ranks(2)
def test_shard_moves_a_dtensor_to_another_dim(ms_mesh):
    with on_mesh(ms_mesh):
        moved = shard(shard(X, -1), 2)
    assert moved.placements == (Shard(2),)
    assert_same(moved, X)


@pytest.mark.ranks(2)
def test_shard_and_halo_explain_bad_arguments(ms_mesh):
    with pytest.raises(RuntimeError, match="inside `with on_mesh"):
        shard(X, 0)
    with on_mesh(ms_mesh):
        x = shard(X, 0)
        for call, error, words in [
            (lambda: shard(X, 4), IndexError, "out of range"),
            (lambda: shard(X, (0, 1)), ValueError, "one dim"),
            (lambda: shard([1.0], 0), TypeError, "expected a tensor"),
            (lambda: halo(X, 0, 1, 1), TypeError, "takes a DTensor"),
            (lambda: halo(x, -5, 1, 1), IndexError, "out of range"),
            (lambda: halo(x, 0, -1, 1), ValueError, "negative"),
        ]:
            with pytest.raises(error, match=words):
                call()
