"""Graphs that are made only of the pointwise calls that skip the fallback."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.traffic import Traffic
from helpers.one_process import whole
from helpers.ranks import randn
from modestack.distributed import on_mesh, shard

pytestmark = pytest.mark.ranks(2)

CALLS = {
    "gelu": F.gelu,
    "product": lambda x: x * x,
    "in place": lambda x: F.relu(x.square().add_(x), inplace=True).tanh(),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_hessian_may_multiply_a_regular_vector(ms_mesh, name):
    def product(x):
        loss = CALLS[name](x.requires_grad_()).sum()
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(grad, x, randn(5, 3, seed=1))[0]

    with on_mesh(ms_mesh, strict="all"):
        result = product(shard(randn(5, 3), 0))
    assert_close(whole(result), product(randn(5, 3)))


@pytest.mark.parametrize("name", CALLS)
def test_a_gradient_that_is_sharded_otherwise_is_not_gathered(ms_mesh, name):
    x, seed = randn(6, 4).requires_grad_(), randn(6, 4, seed=1)
    with on_mesh(ms_mesh, strict="all"):
        sharded, sharded_seed = shard(x.detach(), 0).requires_grad_(), shard(seed, 1)
        result = CALLS[name](sharded)
    with Traffic() as traffic:
        result.backward(sharded_seed, retain_graph=True)
        result.backward(sharded_seed)
    assert set(traffic.messages) <= {"send", "recv"}
    assert sharded.grad.placements == sharded.placements
    assert_close(whole(sharded.grad), torch.autograd.grad(CALLS[name](x), x, 2 * seed)[0])


def test_inference_mode_records_nothing_even_with_gradients_enabled(ms_mesh):
    with on_mesh(ms_mesh):
        x = shard(randn(5, 3), 0).requires_grad_()
        with torch.inference_mode(), torch.enable_grad():
            result = x + x
    assert_close(whole(result), 2 * randn(5, 3))
