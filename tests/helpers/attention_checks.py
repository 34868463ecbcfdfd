"""Compares a function of several operands, each sharded in its own way, with one process."""

import torch
from torch.testing import assert_close

from benchmarks.traffic import Traffic
from helpers.one_process import whole
from helpers.ranks import randn
from modestack.distributed import on_mesh, shard

REGULAR = "regular"  # in place of a dim, for an operand that is not a DTensor


def compare_all(mesh, func, operands, dims, *, twice=False, frozen=(), **tolerances):
    """Returns the sharded run's first result, and the traffic of the call and its backward."""

    def run(tensors):
        learned = [t for i, t in enumerate(tensors) if t.is_floating_point() and i not in frozen]
        for tensor in learned:
            tensor.requires_grad_()
        results = func(*tensors)
        results = [r for r in results if r is not None] if type(results) is tuple else [results]
        weights = [randn(*r.shape, seed=9).to(r.dtype) for r in results]
        grads = torch.autograd.grad(results, learned, weights, create_graph=twice)
        if twice:
            loss = sum(grad.square().sum() for grad in grads) + results[0].sum()
            grads = torch.autograd.grad(loss, learned)
        return results, grads

    expected = run([tensor.clone() for tensor in operands])
    with on_mesh(mesh, strict="all"):
        pairs = zip(operands, dims, strict=True)
        tensors = [t.clone() if dim == REGULAR else shard(t, dim) for t, dim in pairs]
        with Traffic() as traffic:
            results, grads = run(tensors)
    actual = [whole(t) for t in results], [whole(t) for t in grads]
    assert_close(actual, expected, **tolerances)
    return results[0], traffic
