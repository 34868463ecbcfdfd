"""`shard(src=)`, `local_slices` and `from_local`, and what `check=True` asks of inputs."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from benchmarks.traffic import Traffic
from helpers.one_process import whole
from helpers.ranks import grid, randn
from modestack.distributed import from_local, halo, local_slices, on_mesh, shard

pytestmark = pytest.mark.ranks(3)
X = randn(2, 7, 5)


def test_local_slices_are_shards_parts_and_from_local_then_moves_nothing(ms_mesh):
    with on_mesh(ms_mesh, strict="all"):
        for dim in (0, 1, -1, None):
            index, expected = local_slices(X.shape, dim), shard(X, dim)
            assert_close(X[index], distribute_tensor(X, ms_mesh, expected.placements).to_local())
            slab = X[index].clone()
            with Traffic() as traffic:
                x = from_local(slab, dim)
            slab.zero_()
            assert "send" not in traffic.messages
            assert (x.shape, x.placements) == (X.shape, expected.placements)
            assert_close(x.to_local(), expected.to_local())
        with pytest.raises(ValueError, match="negative"):
            local_slices((3, -1), 0)
        with pytest.raises(IndexError):
            local_slices((3,), 1)
    with pytest.raises(RuntimeError, match="on_mesh"):
        local_slices((3,), 0)


def test_slabs_of_any_sizes_make_one_tensor_and_get_their_gradients(ms_mesh):
    rank = dist.get_rank()
    for sizes in [(1, 2, 4), (0, 7, 0), (7, 0, 0), (3, 0, 4), (2, 3, 2)]:
        slab = X.split(sizes, 1)[rank].cpu().requires_grad_()
        with on_mesh(ms_mesh, strict="all", check=True):
            x = from_local(slab, -2)
            loss = (x * X.sin()).square().sum()
        loss.backward()
        assert x.device.type == ms_mesh.device_type
        assert_close(whole(x), X)
        assert_close(slab.grad, (2 * X * X.sin().square()).split(sizes, 1)[rank].cpu())
    with on_mesh(ms_mesh):
        for dtype in (torch.bool, torch.int16, torch.complex64):
            joined = from_local(X.to(dtype).split((0, 2, 5), 1)[rank], 1)
            assert joined.tolist() == X.to(dtype).tolist()


def test_slabs_that_do_not_fit_raise_on_every_rank(ms_mesh):
    odd = {
        r"rank 1 has shape \[2, 7, 4\]": (ValueError, X[..., :4], 1),
        "do not fit": (ValueError, X[0], 1),
        "float32": (ValueError, X.float(), 1),
        "dim": (ValueError, X, 2),
        "requires_grad": (ValueError, X.clone().requires_grad_(), 1),
        "NoneType.*rank 1": (TypeError, None, 1),
        "out of range": (IndexError, X, 3),
    }
    with on_mesh(ms_mesh):
        for match, (error, *arguments) in odd.items():
            with pytest.raises(error, match=match):
                from_local(*(arguments if dist.get_rank() == 1 else (X, 1)))


def test_only_src_needs_the_tensor_and_gets_the_gradient(ms_mesh):
    rank = dist.get_rank()
    for src, dim, tensor in [
        (0, 0, X),
        (2, 1, X.cpu()),
        (1, None, X),
        (1, -1, X.mT),
        (0, None, X.sum()),
    ]:
        mine = tensor.clone().requires_grad_() if rank == src else None
        with on_mesh(ms_mesh, strict="all"):
            x, expected = shard(mine, dim, src=src), shard(tensor, dim)
            x.square().sum().backward()
        assert (x.placements, x.stride()) == (expected.placements, expected.stride())
        assert_close(x.to_local(), expected.to_local())
        if rank == src:
            assert_close(mine.grad, 2 * tensor)
    with on_mesh(ms_mesh):
        with pytest.raises(TypeError, match=r"NoneType.*rank 1"):
            shard(X if rank == 0 else None, 0, src=1)
        with pytest.raises(ValueError, match="src"):
            shard(X, 0, src=rank)
        with pytest.raises(ValueError, match="global rank"):
            shard(X, 0, src=3)
        with pytest.raises(ValueError, match="dim"):
            shard(X, rank, src=0)


@pytest.mark.ranks(4)
def test_a_mesh_of_two_dims_and_a_sub_mesh(ms_mesh):
    mesh, rank = grid(), dist.get_rank()
    row, column = mesh.get_coordinate()
    slabs = {
        (1, 2): X.split((1, 6), 1)[row].split((5, 0), 2)[column],
        (1, 1): X.split((3, 0, 1, 3), 1)[rank],
        (None, 2): X.split((1, 4), 2)[column],
    }
    with on_mesh(mesh, check=True):
        for dims, slab in slabs.items():
            mine = X.clone().requires_grad_() if rank == 3 else None
            expected, sent = X[local_slices(X.shape, dims)], shard(mine, dims, src=3)
            assert_close([from_local(slab, dims).to_local(), sent.to_local()], [expected] * 2)
            sent.square().sum().backward()
            assert rank != 3 or torch.allclose(mine.grad, 2 * X)
        with pytest.raises(ValueError, match="do not fit"):
            from_local(X[:, : rank + 1], (1, 2))
        with pytest.raises(RuntimeError, match="replicas"):
            from_local(X + (rank == 3), (None, 2))
    with on_mesh(mesh["columns"]):
        assert_close(whole(shard(None if column else X + row, 1, src=2 * row)), X + row)


def test_check_compares_what_shard_is_given(ms_mesh):
    odd = {"values": (X + 1, 1), "shape": (X[:1], 1), "dtype": (X.float(), 1), "dim": (X, 2)}
    with on_mesh(ms_mesh, check=True):
        for match, arguments in odd.items():
            with pytest.raises(RuntimeError, match=f"rank 2 has {match}"):
                shard(*(arguments if dist.get_rank() == 2 else (X, 1)))
        x = shard(X, 1 if dist.get_rank() else -2)
        loss = (x * 2).sum()
        if dist.get_rank() == 0:
            assert_close(loss.item(), 2 * X.sum().item())


def test_check_refuses_a_dtensor_whose_parts_are_not_one_tensor(ms_mesh):
    rank = dist.get_rank()

    def made(sizes, **options):
        return DTensor.from_local(X.split(sizes, 1)[rank], ms_mesh, [Shard(1)], **options)

    geometry = {"shape": X.shape, "stride": X.stride()}
    with on_mesh(ms_mesh, check=True):
        for x in (made((3, 3, 1)), made((3, 2, 2), **geometry)):
            for use in (torch.mean, torch.relu, lambda x: halo(x, 1, 1, 1)):
                with pytest.raises(RuntimeError, match=r"distributed\.from_local"):
                    use(x)
        with pytest.raises(RuntimeError, match="replicas"):
            DTensor.from_local(X + rank, ms_mesh, [Replicate()]).sum()
        assert_close(whole(made((3, 3, 1), **geometry).mean()), X.mean())
