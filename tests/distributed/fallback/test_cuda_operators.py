"""On CUDA some functions reach other operators than on cpu. Those must keep the shards too."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.testing import assert_close

from helpers.one_process import compare, whole
from helpers.ranks import randn
from modestack.distributed import on_mesh, shard

aten = torch.ops.aten
pytestmark = pytest.mark.ranks(3)

ON_CUDA = {
    "grid_sample": lambda x: torch.cudnn_grid_sampler(x, x[..., :2] * 2),
    "dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "rms_norm": lambda x: aten._fused_rms_norm(x, [6], x.new_ones(6), None)[0],
    "softmax under autocast": lambda x: torch._softmax(x.half(), 0, True),
    "log_softmax under autocast": lambda x: torch._log_softmax(x.half(), 0, True),
}


@pytest.mark.parametrize("name", ON_CUDA)
def test_they_keep_a_sharded_batch_on_meta(ms_mesh, name):
    with on_mesh(ms_mesh, strict=True):
        x = shard(torch.empty(5, 2, 3, 6, device="meta"), 0).requires_grad_()
        out = ON_CUDA[name](x)
        out.sum().backward()
    assert out.placements == x.grad.placements == (Shard(0),)


@pytest.mark.parametrize("batch", [5, 2])
@pytest.mark.parametrize("corners", [True, False])
def test_grid_sample_keeps_a_sharded_batch(ms_mesh, batch, corners):
    fixed = randn(batch, 4, 3, 2, seed=1).tanh()
    for grid_of in (lambda x: fixed, lambda x: x[..., :2].tanh()):

        def sample(x, grid_of=grid_of):
            return F.grid_sample(x, grid_of(x), align_corners=corners)

        out, _ = compare(ms_mesh, sample, randn(batch, 2, 3, 6), 0)
        assert out.placements == (Shard(0),)


def test_cudnns_sampler_gives_the_values_of_grid_sample(ms_mesh):
    x, grid = randn(5, 2, 3, 6).requires_grad_(), randn(5, 4, 3, 2).requires_grad_()
    expected = F.grid_sample(x, grid, align_corners=True)
    with on_mesh(ms_mesh, strict=True):
        actual = torch.cudnn_grid_sampler(shard(x, 0), shard(grid, 0))
        grads = torch.autograd.grad(actual.square().sum(), (x, grid))
    assert_close(whole(actual), expected)
    assert_close(grads, torch.autograd.grad(expected.square().sum(), (x, grid)))


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("func", [F.logsigmoid, lambda x: F.rms_norm(x, [7])])
def test_functions_whose_kernels_differ_are_right_and_stay_sharded(ms_mesh, func, dim):
    out, _ = compare(ms_mesh, func, randn(5, 7) * 30, dim)
    assert out.placements == (Shard(dim % 2),)
