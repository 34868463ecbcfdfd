"""Pieces of local tensors reach the ranks that want them, and their gradients come back."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.testing import assert_close

from benchmarks.traffic import Traffic
from helpers.ranks import grid, randn
from modestack.distributed import halo, on_mesh, shard
from modestack.distributed._base.layout import Layout, to_local
from modestack.distributed._base.transfer import Transfer, move


def assert_same_derivatives(x, sharded, mine, everyones, me):
    """`mine` is this rank's function of `sharded`, and `everyones` are all ranks' of `x`."""
    assert_close(mine, everyones[me])
    first = torch.autograd.grad(mine.sin().sum(), sharded, create_graph=True)[0]
    expected = torch.autograd.grad(sum(y.sin().sum() for y in everyones), x, create_graph=True)[0]
    assert_close(first.full_tensor(), expected)
    local = to_local(first, Layout.of(first))
    second = torch.autograd.grad(local.square().sum(), sharded)[0]
    assert_close(second.full_tensor(), torch.autograd.grad(expected.square().sum(), x)[0])


@pytest.mark.ranks(3)
def test_each_rank_gets_any_ranges_that_it_asks_for(ms_mesh):
    rng = random.Random(0)
    for size in (1, 2, 4, 7, 9):
        x = randn(2, size, 3).requires_grad_()
        with on_mesh(ms_mesh):
            sharded = shard(x.detach(), 1).requires_grad_()
        layout = Layout.of(sharded)
        axis = layout.axis(1)
        needs = [
            [range(*sorted(rng.choices(range(size + 1), k=2))) for _ in range(rng.randint(1, 3))]
            for _ in range(3)
        ]
        mine = move(to_local(sharded, layout), Transfer.along(1, axis, axis.spans, needs))
        everyones = [torch.cat([x[:, s.start : s.stop] for s in spans], 1) for spans in needs]
        assert_same_derivatives(x, sharded, mine, everyones, axis.me)


@pytest.mark.ranks(3)
def test_a_halo_passes_the_ends_as_padding_does(ms_mesh):
    for mode in ("constant", "circular", "reflect", "replicate"):
        for size, before, after in ((7, 1, 2), (7, 6, 0), (4, 3, 3), (2, 0, 1), (5, 0, 0)):
            x = randn(2, 3, size).requires_grad_()
            with on_mesh(ms_mesh):
                sharded = shard(x.detach(), 2).requires_grad_()
            axis, padded = Layout.of(sharded).axis(2), F.pad(x, (before, after), mode)
            everyones = [padded[..., s.start : s.stop + before + after] for s in axis.spans]
            mine = halo(sharded, -1, before, after, mode=mode)
            assert_same_derivatives(x, sharded, mine, everyones, axis.me)
    with pytest.raises(ValueError, match="one of 'constant'"):
        halo(sharded, -1, 1, 1, mode="wrap")
    for mode, width in (("reflect", 5), ("circular", 6)):
        with pytest.raises(ValueError, match="too wide"):
            halo(sharded, -1, 0, width, mode=mode)


@pytest.mark.ranks(4)
def test_changing_the_sharded_dims_sends_no_more_than_a_shard():
    x = randn(5, 1, 6)
    for before in ((0, 2), (2, 2), (None, 0), (1, 0)):
        for after in ((2, 0), (0, 0), (0, 1)):
            with on_mesh(grid()):
                sharded = shard(x, before)
                with Traffic() as traffic:
                    moved = shard(sharded, after)
            assert moved.placements == tuple(map(Shard, after))
            assert_close(moved.full_tensor(), x)
            assert set(traffic.messages) <= {"send", "recv"}
            assert traffic.bytes["recv"] <= moved.to_local().nbytes + 1  # and a byte to connect
