"""Moving a tensor costs backward no more memory than the tensor's own shard."""

import weakref

import pytest
import torch
import torch.nn.functional as F

from helpers.moving_cases import tokens
from helpers.one_process import compare
from helpers.ranks import randn
from modestack.distributed import on_mesh, shard


@pytest.mark.ranks(2)
def test_backward_keeps_a_moved_view_but_not_its_base(ms_mesh):
    weight = randn(4, 4).requires_grad_()
    for use in (F.gelu, lambda rows: rows**3, lambda rows: torch.addmm(weight[0], rows, weight)):
        with on_mesh(ms_mesh):
            base = shard(randn(3, 5, 4), 1).requires_grad_() * 2
            storage = weakref.ref(base.to_local().untyped_storage())
            loss = use(base.view(-1, 4)).sum()
            del base
        assert storage() is None
        loss.backward()
        with on_mesh(ms_mesh):
            base = shard(randn(3, 5, 4), 1).requires_grad_() * 2
            loss = use(base.view(-1, 4)).sum()
            base.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.ranks(2)
def test_a_residual_around_a_change_of_the_sharded_dim_gathers_no_gradient(ms_mesh):
    def block(x):
        x = tokens(x).sin()
        return F.layer_norm(x, [4]).reshape(-1, 4).view(x.shape) + x

    _, traffic = compare(ms_mesh, block, randn(2, 4, 5, 3), 2, strict="all")
    assert set(traffic.messages) <= {"send", "recv", "allreduce"}
