"""Comparing a sharded call with the same call in one process."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import modestack as ms
from benchmarks.traffic import Traffic
from helpers import ranks
from modestack.distributed._base.cache import BoundedCache
from modestack.distributed._spatial import conv_autograd, geometry


def randn(*shape, seed=0, dtype=torch.float64):
    """Tensors of different sizes do not start with the same numbers."""
    return ranks.randn(*shape, seed=seed + math.prod(shape), dtype=dtype)


def treat_shards_as_large(monkeypatch):
    """Makes these small shards take the way of large ones, which are convolved in place."""
    monkeypatch.setattr(conv_autograd, "_IN_PLACE_FROM", 1)
    monkeypatch.setattr(geometry, "_plans", BoundedCache(4096))


def part(whole, like):
    """This rank's part of `whole` if it were placed as the DTensor `like` is."""
    mesh = like.device_mesh
    for i, placement in enumerate(like.placements):
        if placement.is_shard():
            size = -(-whole.shape[placement.dim] // mesh.size(i))
            start = mesh.get_local_rank(i) * size
            whole = whole[(slice(None),) * placement.dim + (slice(start, start + size),)]
    return whole


def assert_same(actual, expected, **tolerances):
    if isinstance(actual, DTensor):
        assert actual.shape == expected.shape
        assert not any(placement.is_partial() for placement in actual.placements)
        actual, expected = actual.to_local(), part(expected, actual)
    assert_close(actual, expected, equal_nan=True, **tolerances)


def check(mesh, dims, fn, x, *params, twice=True, slack=None, **tolerances):
    """`fn(x, *params)` stays sharded, gathers nothing, and has one process's derivatives.

    With `slack`, a rank receives at most that many slices beyond those that its outputs read.
    """
    x, *params = (t.detach().requires_grad_() for t in (x, *params))
    expected = fn(x, *params)
    with ms.distributed.on_mesh(mesh, strict=True):
        sharded = ms.distributed.shard(x.detach(), dims).requires_grad_()
        with Traffic() as forward:
            out = fn(sharded, *params)
    if isinstance(out, tuple):
        assert_same(out[1], expected[1])
        out, expected = out[0], expected[0]
    assert out.placements == sharded.placements
    assert_same(out, expected, **tolerances)
    assert set(forward.messages) <= {"send", "recv"}
    if slack is not None:
        assert forward.bytes["recv"] <= bytes_read(fn, x, params, sharded, out, slack)

    seed = randn(*expected.shape, seed=1).to(expected.dtype).requires_grad_()
    with ms.distributed.on_mesh(mesh):
        sharded_seed = ms.distributed.shard(seed.detach(), dims).requires_grad_()
    ours, theirs = [sharded, *params], [x, *params]
    with Traffic() as backward:
        grads = torch.autograd.grad(out, ours, sharded_seed, retain_graph=True)
    wanted = torch.autograd.grad(expected, theirs, seed, create_graph=twice)
    for grad, want, source in zip(grads, wanted, ours, strict=True):
        assert isinstance(grad, DTensor) == isinstance(source, DTensor)
        assert_same(grad, want, **tolerances)
    assert set(backward.messages) <= {"send", "recv", "allreduce"}
    assert backward.bytes["allreduce"] <= mesh.ndim * sum(p.nbytes + 8 for p in params)
    assert backward.bytes["send"] == forward.bytes["recv"]
    if not twice:
        return forward

    grads = torch.autograd.grad(out, ours, sharded_seed, create_graph=True)
    directions = [randn(*t.shape, seed=2).to(t.dtype) for t in theirs]
    with ms.distributed.on_mesh(mesh):
        sharded_directions = [ms.distributed.shard(directions[0], dims), *directions[1:]]
    second = torch.autograd.grad(
        grads, [sharded_seed, *ours], sharded_directions, allow_unused=True
    )
    wanted = torch.autograd.grad(wanted, [seed, *theirs], directions, materialize_grads=True)
    for grad, want in zip(second, wanted, strict=True):
        assert_same(torch.zeros_like(want) if grad is None else grad, want, **tolerances)
    return forward


@torch.no_grad()
def bytes_read(fn, x, params, sharded, out, slack):
    """Finds which slices reach this rank's outputs by poisoning them one at a time."""
    dim = sharded.placements[0].dim
    size = x.shape[dim]
    read = []
    for i in range(size):
        result = fn(x.index_fill(dim, torch.tensor(i), torch.nan), *params)
        if part(result[0] if isinstance(result, tuple) else result, out).isnan().any():
            read.append(i)
    held = part(torch.arange(size).view([1] * dim + [-1]), sharded).flatten().tolist()
    between = set(range(read[0], read[-1] + 1) if read else ())
    return (len(between - set(held)) + slack) * x.nbytes // size


def check_or_refuse(mesh, dims, fn, x, *params, **options):
    """`check`, unless one process refuses the call: then every rank does, and sends nothing."""
    try:
        fn(x, *params)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        with ms.distributed.on_mesh(mesh), Traffic() as traffic, pytest.raises(type(error)):
            fn(ms.distributed.shard(x, dims), *params)
        assert not traffic.messages
        return False
    check(mesh, dims, fn, x, *params, **options)
    return True


@contextlib.contextmanager
def described(case):
    try:
        yield
    except Exception as error:
        error.add_note(f"rank {dist.get_rank()}, case {case}")
        raise
