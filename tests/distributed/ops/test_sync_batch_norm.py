"""`nn.SyncBatchNorm` equals a batch norm of every mesh's samples in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from benchmarks.traffic import Traffic
from helpers.one_process import randomized, whole
from helpers.ranks import DEVICE, grid, randn
from modestack.distributed import on_mesh, shard

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="torch's SyncBatchNorm refuses the cpu")


def step(layer, x, weights, twice):
    result = layer(x.requires_grad_())
    loss = (result.sin() * weights).sum()
    if twice:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward()
    return result, x.grad


def layers(group=None):
    plain = randomized(nn.BatchNorm2d(3))
    return plain, nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain), group)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiled", [False, True])
def test_on_one_mesh_it_is_a_batch_norm(ms_mesh, compiled):
    plain, synced = layers()
    x, weights = randn(2, 3, 5, 4), randn(2, 3, 5, 4, seed=1)
    expected = step(plain, x.clone(), weights, twice=False)
    if compiled:
        synced.compile(backend="aot_eager")
    with on_mesh(ms_mesh, strict="all"):
        actual = step(synced, shard(x, 2), weights, twice=False)
    assert_close([whole(t) for t in actual], expected)
    assert_close(synced.state_dict(), plain.state_dict())
    assert_close([p.grad for p in synced.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.ranks(2)
def test_it_costs_one_all_reduce_each_way(ms_mesh):
    with on_mesh(ms_mesh, strict="all"):
        x, seed = shard(randn(2, 3, 5, 4), 2).requires_grad_(), shard(randn(2, 3, 5, 4), 2)
        with Traffic() as traffic:
            layers()[1](x).backward(seed)
    assert traffic.messages == {"allreduce": 2}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("group", ["all ranks", "one rank of each mesh"])
@pytest.mark.parametrize(("dim", "twice"), [(2, False), (0, False), (1, False), (3, True)])
def test_it_shares_statistics_between_meshes(ms_mesh, group, dim, twice):
    replicas = grid().get_group("rows")
    plain, synced = layers(None if group == "all ranks" else replicas)
    x, weights = randn(3, 3, 5, 4) + 10, randn(3, 3, 5, 4, seed=1)
    mine = [slice(0, 1), slice(1, 3)][replicas.rank()]
    expected = step(plain, x.clone(), weights, twice)
    with on_mesh(grid()["columns"], strict="all"):
        actual = step(synced, shard(x[mine], dim), weights[mine], twice)
    assert_close([whole(t) for t in actual], [t[mine] for t in expected])
    assert_close(synced.state_dict(), plain.state_dict())
    # As in torch, each replica has its own term of a parameter's gradient, for DDP to reduce.
    for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
        dist.all_reduce(ours.grad, group=replicas)
        assert_close(ours.grad, theirs.grad)


@pytest.mark.ranks(2)
def test_it_refuses_what_it_cannot_share(ms_mesh):
    alone = torch.distributed.init_device_mesh(DEVICE, (2, 1), mesh_dim_names=("data", "own"))
    with on_mesh(alone["own"]), pytest.raises(NotImplementedError, match="SyncBatchNorm"):
        layers()[1](shard(randn(2, 4, 5, 4), 2))
