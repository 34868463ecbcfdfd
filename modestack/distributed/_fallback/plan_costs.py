"""What a plan costs in memory: which tensors it leaves whole on every rank."""

import math
from collections.abc import Sequence
from typing import Any

from torch.distributed.tensor import Shard

from modestack._torch.dtensor import Spec
from modestack._torch.operators import Operator
from modestack._torch.trees import leaves
from modestack.distributed._base.gathers import is_gather, is_parameter
from modestack.distributed._base.origin import current_origin
from modestack.distributed._fallback.plan import Plan, written_by
from modestack.distributed._fallback.redistribute import has_partials


def made_whole(
    plan: Plan, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], given: list[Spec]
) -> list[Spec]:
    """The activations of which each rank gets the whole, when the operands are as `given`."""
    whole = []
    for tensor, spec, wanted in zip(leaves((args, kwargs)), given, plan.inputs, strict=True):
        if spec.placements != wanted.placements and not is_parameter(tensor):
            # An operand that is written goes back to its own placements afterwards.
            returns = any(tensor is target for target in written_by(op, args, kwargs))
            if is_gather(spec, wanted) or (returns and is_gather(wanted, spec)):
                whole.append(spec)
    summed = [spec for spec in plan.outputs or () if spec is not None and has_partials(spec)]
    # What backward sums is the gradient of a tensor that was whole in forward.
    if summed and not op.is_view and (origin := current_origin()) and not origin.backward:
        whole += [spec for spec in summed if _is_large(spec, plan.inputs)]
    return whole


def _is_large(result: Spec, operands: list[Spec]) -> bool:
    """Whether a sum over the ranks is an activation, as a product along a sharded dim may be.

    It is small if it is smaller than every sharded operand, or is what remains of the largest
    without its sharded dim, as a weighted mean is.
    """
    sharded = [
        (math.prod(spec.shape), spec.shape[p.dim])
        for spec in operands
        for i, p in enumerate(spec.placements)
        if isinstance(p, Shard) and result.placements[i].is_partial() and spec.mesh.size(i) > 1
    ]
    if not sharded:
        return False
    size, (smallest, _), (largest, length) = math.prod(result.shape), min(sharded), max(sharded)
    return size >= smallest and size * length > largest


def is_spread(spec: Spec) -> bool:
    """A shard of a dim of size 1, such as pooling leaves, is all on one rank."""
    return math.prod(spec.shape) > 1 and any(
        spec.shape[p.dim] > 1 if isinstance(p, Shard) else not p.is_replicate()
        for p in spec.placements
    )


def grows(spec: Spec, wanted: Spec) -> bool:
    pairs = zip(spec.placements, wanted.placements, strict=True)
    return math.prod(spec.shape) > 1 and any(
        now.is_shard() and then.is_replicate() for now, then in pairs
    )


def keeps_no_shard(specs: list[Spec], wanted: list[Spec]) -> bool:
    """Whether a plan moves everything that some dim of the mesh divides, as softmax along it does.

    Bringing one operand to the shards of another is not gathering, nor is moving a dim of size 1.
    """
    if all(spec.placements == want.placements for spec, want in zip(specs, wanted, strict=True)):
        return False
    mesh = specs[0].mesh
    for i in range(mesh.ndim):
        kept = [
            p == want.placements[i]
            for spec, want in zip(specs, wanted, strict=True)
            if isinstance(p := spec.placements[i], Shard) and spec.shape[p.dim] > 1
        ]
        if kept and not any(kept) and mesh.size(i) > 1:
            return True
    return False
