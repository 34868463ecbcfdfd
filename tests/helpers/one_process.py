"""Runs a function sharded and whole, and compares results, gradients and buffers."""

import copy

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from benchmarks.traffic import Traffic
from helpers.ranks import DEVICE, randn
from modestack.distributed import on_mesh, shard


def randomized(module):
    """`module` in float64, with parameters and statistics that are the same on every rank."""
    module = module.to(DEVICE, torch.float64)
    for seed, tensor in enumerate(module.state_dict().values()):
        if tensor.is_floating_point():
            tensor.copy_(randn(*tensor.shape, seed=seed).abs() + 0.1)
    return module


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def step(func, x, twice):
    """Forward now, and a function that runs backward."""
    result = func(x)
    results = list(result) if isinstance(result, tuple | list) else [result]
    loss = sum((r.sin() * randn(*r.shape, seed=9)).sum() for r in results if r.requires_grad)
    if twice:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    return results, loss


def compare(mesh, func, x, dim, *, strict=True, twice=False):
    """Returns the sharded run's first result, and its traffic forward and backward."""
    reference = copy.deepcopy(func) if isinstance(func, nn.Module) else func
    plain = x.clone().requires_grad_()
    expected, loss = step(reference, plain.clone(), twice)
    loss.backward()

    with Traffic() as traffic:
        with on_mesh(mesh, strict=strict):
            sharded = shard(x, dim).requires_grad_()
            actual, loss = step(func, sharded.clone(), twice)
        loss.backward()

    assert_close([whole(r) for r in actual], expected, equal_nan=True)
    assert sharded.grad.placements == sharded.placements
    assert_close(whole(sharded.grad), plain.grad, equal_nan=True)
    if isinstance(func, nn.Module):
        assert_close(func.state_dict(), reference.state_dict())
        for mine, theirs in zip(func.parameters(), reference.parameters(), strict=True):
            assert not isinstance(mine.grad, DTensor)
            assert_close(mine.grad, theirs.grad)
    return actual[0], traffic
