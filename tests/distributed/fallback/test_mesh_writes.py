"""Writes reach every view of the same memory, even views that the shards cannot give."""

import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from helpers.one_process import compare, whole
from helpers.ranks import grid, randn
from modestack.distributed import on_mesh, shard

pytestmark = pytest.mark.filterwarnings("ignore:on_mesh has no sharding rule")


def seen_by_an_earlier_view(x):
    view = x[:, 2:5]
    x.mul_(2)
    return view


def seen_by_an_earlier_reshape(x):
    flat = x.view(-1)
    x.mul_(2)
    return flat.mean()


def seen_by_a_sibling(x):
    left, right = x[:, :4], x[:, 2:]
    left.add_(1)
    return right


def assigned(x):
    x[:, 1:6:2] = x[:, :3] * 2
    x[0, -1] = 3.0
    return x


def masked(x):
    x[x > 0] = 0
    x[:, [0, 5]] = randn(3, 2)
    return x


def into_a_plain_tensor(x):
    total = torch.zeros(3, 7, dtype=torch.float64)
    total += x
    total[1:].mul_(x[:2])
    assert not isinstance(total, DTensor)
    return total


WRITES = {
    "slice": lambda x: (x[:, 2:5].mul_(2), x),
    "select": lambda x: (x[:, 6].zero_(), x),
    "view of a slice": lambda x: (x[:, 1:].t()[2:4].sin_(), x),
    "flattened": lambda x: (x.view(-1)[3:9].neg_(), x),
    "diagonal": lambda x: (x.diagonal().fill_(1), x),
    "other dim": lambda x: (x[1:].mul_(2), x),
    "along the sharded dim": lambda x: x.cumsum_(1),
    "geometry": lambda x: x.unsqueeze_(0).transpose_(1, 2) * 2,
    "earlier reshape": seen_by_an_earlier_reshape,
    **{
        f.__name__: f
        for f in (seen_by_an_earlier_view, seen_by_a_sibling, assigned, masked, into_a_plain_tensor)
    },
}


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param(2, marks=[pytest.mark.ranks(2), pytest.mark.slow]),
        pytest.param(3, marks=pytest.mark.ranks(3)),
    ],
)
@pytest.mark.parametrize("name", WRITES)
def test_writes_and_their_gradients_equal_one_process(ms_mesh, ranks, name):
    compare(ms_mesh, WRITES[name], randn(3, 7), 1, strict=False)
    with torch.inference_mode():
        expected = WRITES[name](randn(3, 7))
        with on_mesh(ms_mesh):
            actual = WRITES[name](shard(randn(3, 7), 1))
        if isinstance(actual, tuple):
            actual, expected = actual[1], expected[1]
        assert_close(whole(actual), expected)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("seed", range(6))
def test_random_programs_of_views_and_writes(ms_mesh, seed):
    def program(x):
        rng, tensors = random.Random(seed), [x]
        for step in range(16):
            tensor = rng.choice(tensors)
            dim = rng.randrange(tensor.ndim)
            start = rng.randrange(tensor.shape[dim])
            if rng.random() < 0.4:
                tensor.add_(step)
            elif rng.random() < 0.3:
                tensors.append(tensor.transpose(0, dim))
            else:
                tensors.append(tensor.narrow(dim, start // 2, tensor.shape[dim] - start))
        return tensors

    with on_mesh(grid()):
        actual = program(shard(randn(5, 6, 7), (0, 2)))
    assert_close([whole(tensor) for tensor in actual], program(randn(5, 6, 7)))


@pytest.mark.ranks(2)
def test_out_arguments_are_filled_and_resized(ms_mesh):
    x = randn(3, 7)
    with on_mesh(ms_mesh):
        outs = [shard(torch.zeros_like(x), 0), shard(randn(0), None), torch.zeros_like(x)]
        for out in outs:
            assert torch.add(shard(x, 1), 1, out=out) is out
    for out in outs:
        assert_close(whole(out), x + 1)


@pytest.mark.ranks(2)
def test_a_view_that_is_dropped_frees_its_copy_and_its_source(ms_mesh):
    with on_mesh(ms_mesh), torch.no_grad():
        x = shard(randn(3, 7), 1)
        view = x[:, 1:4]
        copy, source = (weakref.ref(t.to_local().untyped_storage()) for t in (view, x))
        x.add_(1)
        del view
        gc.collect()
        assert copy() is None
        del x
        gc.collect()
        assert source() is None


@pytest.mark.ranks(2)
def test_addressing_memory_is_refused(ms_mesh):
    with on_mesh(ms_mesh), pytest.raises(NotImplementedError, match="as_strided"):
        shard(randn(4, 4), 0).as_strided((2, 2), (1, 2))


@pytest.mark.ranks(2)
def test_a_write_reaches_a_slice_of_a_plain_parameter(ms_mesh):
    ids = torch.tensor([0, 1, 3])
    ours, theirs = (torch.nn.Parameter(randn(4, 4) * 3) for _ in range(2))
    F.embedding(ids, theirs[:, :2], max_norm=1.0).sum().backward()
    with on_mesh(ms_mesh):
        F.embedding(shard(ids, 0), ours[:, :2], max_norm=1.0).sum().backward()
    assert_close((ours, ours.grad), (theirs, theirs.grad))


@pytest.mark.ranks(2)
def test_autograd_sees_a_foreach_write(ms_mesh):
    def doubled(x, index):
        view = x[index]
        torch._foreach_mul_([view], 2.0)
        return x, view

    for index in (slice(1, None), (..., slice(3, None))):
        compare(ms_mesh, lambda x, index=index: doubled(x, index), randn(3, 7), 1)
    with on_mesh(ms_mesh):
        y = shard(randn(3, 7), 1).requires_grad_().exp()
        loss = y.sum()
        with torch.no_grad():
            torch._foreach_mul_([y], 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
