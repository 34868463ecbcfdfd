"""Runs torch's OpInfo samples sharded, and compares them with one process."""

import random
import warnings
from collections import Counter
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard
from torch.utils import _pytree as pytree

from helpers.ranks import DEVICE
from modestack.distributed import on_mesh, shard

# Their values are random or uninitialised, so that only shapes can be compared.
UNREPEATABLE = (
    *("empty", "new_empty", "rand", "bernoulli", "cauchy", "exponential", "geometric", "normal"),
    *("log_normal", "uniform", "resize", "nn.functional.rrelu", "nn.functional.dropout"),
    *("nn.functional.alpha_dropout", "nn.functional.feature_alpha_dropout"),
)

KERNELS = "cpu" if DEVICE == "sim" else DEVICE  # sim runs the cpu's.


@cache
def catalogue():
    """Without sparse ops, and those whose results cannot be pickled."""
    pytest.importorskip("expecttest", reason="torch's OpInfo samples need expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return {
        op.full_name: op
        for op in op_db
        if op.supported_dtypes(KERNELS)
        and not op.name.startswith(("sparse", "jiterator", "hash_tensor", "chalf"))
    }


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def whole(tensor, repeatable):
    if not isinstance(tensor, DTensor):
        return tensor
    # Built by hand: full_tensor() would hide a part that has the wrong size or dtype.
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, tensor.to_local().detach().resolve_conj().clone())
    (placement,) = tensor.placements
    if isinstance(placement, Shard):
        result = torch.cat(parts, placement.dim)
    else:
        assert placement.is_replicate(), placement
        result = parts[0]
        if repeatable:
            torch.testing.assert_close(parts[-1], result, equal_nan=True)
    assert (result.shape, result.dtype) == (tensor.shape, tensor.dtype), result.shape
    return result


def weighted_sum(tensors):
    generator = torch.Generator().manual_seed(0)
    return sum(
        (t * torch.randn(t.shape, dtype=t.dtype, generator=generator)).sum().real for t in tensors
    )


def run(func, sample, dims, differentiate, twice):
    """Results, operands afterwards, and gradients. `dims` has a dim or None for each tensor."""
    remaining, sources = iter(dims), []

    def prepare(tensor):
        source = tensor.detach().clone().requires_grad_(differentiate and tensor.requires_grad)
        sources.append(source)
        dim = next(remaining)
        operand = source if dim is None else shard(source, dim)
        # The backward of a product reads the gradient, where that of a clone only passes it on.
        return operand * 1 if source.requires_grad else operand.clone()

    operands = (sample.input, sample.args, sample.kwargs)
    first, args, kwargs = operands = pytree.tree_map_only(torch.Tensor, prepare, operands)
    results = func(first, *args, **kwargs)
    found = [*pytree.tree_leaves(results), *tensors_in(operands)]
    learned = [t for t in tensors_in(sample.output_process_fn_grad(results)) if t.requires_grad]
    sources = [t for t in sources if t.requires_grad]
    if twice and learned:
        loss = weighted_sum(t * t for t in learned)
        grads = torch.autograd.grad(loss, sources, create_graph=True, materialize_grads=True)
        # A gradient that is constant could not be differentiated alone.
        learned = [grad + source for grad, source in zip(grads, sources, strict=True)]
    return found, weighted_sum(learned) if learned else None, sources


def finish(found, loss, sources):
    return [
        *found,
        *(torch.autograd.grad(loss, sources, materialize_grads=True) if loss is not None else ()),
    ]


def has_dropout(op, sample):
    return sample.args[9] if "multi_head" in op.name else sample.kwargs.get("dropout_p")


def attempt(mesh, op, func, sample, dims, inference, twice):
    """The outcome for one case, or None if one process cannot run it either."""
    differentiate = op.supports_autograd and not inference
    try:
        expected = finish(*run(func, sample, [None] * len(dims), differentiate, twice))
    except Exception:
        return None
    try:
        with torch.inference_mode(inference), on_mesh(mesh):
            pending = run(func, sample, dims, differentiate, twice)
        actual = finish(*pending)
    except Exception as error:
        return f"raises {type(error).__name__}: {str(error)[:200]}"
    try:
        actual = [whole(item, "empty" not in op.name) for item in actual]
        assert len(actual) == len(expected), "the number of results"
        for got, wanted in zip(actual, expected, strict=True):
            if not isinstance(wanted, torch.Tensor | float | complex):
                assert got is wanted or got == wanted, (got, wanted)
            elif op.name.startswith(UNREPEATABLE) or has_dropout(op, sample):
                assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            else:
                torch.testing.assert_close(got, wanted, equal_nan=True)
    except Exception as error:
        return f"WRONG {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return "right"


def layouts(sample, ranks, even, rng):
    """Ways to shard a sample: the tensor in the lead on each dim, and the rest at random."""
    tensors = tensors_in((sample.input, sample.args, sample.kwargs))
    if any(t.layout != torch.strided or t.numel() > 20_000 for t in tensors):
        return
    for lead, tensor in enumerate(tensors):
        for dim, size in enumerate(tensor.shape):
            if size and (size % ranks == 0) == even:
                dims = [rng.choice([None, None, *range(t.ndim)]) for t in tensors]
                if rng.random() < 0.5:
                    dims = [dim if t.ndim == tensor.ndim else None for t in tensors]
                dims[lead] = dim
                yield dims


def sweep(mesh, name, cases, seed=0, twice=False):
    """Tries about `cases` even and as many uneven cases of one op. Returns counted outcomes.

    With `twice`, the gradients that are compared are second derivatives.
    """
    op, rng, outcomes = catalogue()[name], random.Random(f"{name}{seed}"), Counter()
    dtypes = (torch.float64, torch.complex128, torch.int64, torch.float32)
    dtype = next((d for d in dtypes if d in op.supported_dtypes(KERNELS)), None)
    if dtype is None:
        return outcomes
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        learns = op.supports_autograd and dtype != torch.int64
        samples = list(op.sample_inputs(DEVICE, dtype, requires_grad=learns))
        for even in (True, False):
            choices = [(s, dims) for s in samples for dims in layouts(s, mesh.size(), even, rng)]
            for sample, dims in rng.sample(choices, min(cases, len(choices))):
                in_place = (
                    op.inplace_variant and not sample.broadcasts_input and rng.random() < 0.25
                )
                func, inference = op.inplace_variant if in_place else op.op, rng.random() < 0.15
                outcome = attempt(mesh, op, func, sample, dims, inference, twice)
                everyone = [None] * mesh.size()
                dist.all_gather_object(everyone, outcome)
                if len({str(o).split()[0] for o in everyone}) > 1:
                    outcome = f"WRONG on some ranks: {everyone}"
                if outcome not in (None, "right"):
                    outcome += f" [{dims=}, {bool(in_place)=}, {inference=}, {sample.summary()}]"
                if outcome is not None:
                    outcomes[outcome] += 1
    return outcomes
