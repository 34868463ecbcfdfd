"""Checks on a plan that came from DTensor, for the ways in which its rules go wrong.

Most rules were written for even shards and common arguments. Each check gives the same answer on
every rank.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard

from modestack._torch.dtensor import Spec
from modestack._torch.operators import Operator
from modestack._torch.sharding_prop import dtype_of
from modestack._torch.trees import leaves, replaced
from modestack.distributed._base.dry_run import asking_torch, run_on_meta
from modestack.distributed._fallback.plan import Plan, is_simple
from modestack.distributed._fallback.tested_ops import FOR_EACH

RESHAPES = {"view", "_unsafe_view"}
_COMBINE_ALIKE = {"amax", "amin", "max", "min", "prod"}


def is_valid(
    plan: Plan, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], given: list[Spec]
) -> bool:
    outputs = [spec for spec in plan.outputs or () if spec is not None]
    # DTensor counts a mask as indexing one dim, however many it has.
    if any(
        t.dtype in (torch.bool, torch.uint8) for t in leaves(op.argument("indices", args, kwargs))
    ):
        return False
    if not _has_known_placements(plan, op, outputs, given):
        return False
    if op.name.startswith(FOR_EACH) or op.namespace != "aten":
        return True
    if not _is_divided_alike([*plan.inputs, *outputs], may_reshape=op.name in RESHAPES):
        return False
    # Rewritten arguments are this rank's own, and views are cheap to check as they are made.
    return bool(plan.rewritten or op.is_view) or all(
        _gives_planned_shapes(plan, op, args, kwargs, last) for last in (False, True)
    )


def _has_known_placements(plan: Plan, op: Operator, outputs: list[Spec], given: list[Spec]) -> bool:
    if all(map(is_simple, given)) and not all(map(is_simple, plan.inputs)):
        return False
    inherited = {placement for spec in given for placement in spec.placements}
    for p in {placement for spec in outputs for placement in spec.placements} - inherited:
        if type(p) in (Shard, Replicate):
            continue
        if type(p) is not Partial or op.written:
            return False
        # Indices and means cannot be combined like this, and only a sum can have no terms.
        # Collectives treat a complex number as two real ones, which only a sum allows.
        if p.reduce_op != "sum" and (
            op.name not in _COMBINE_ALIKE
            or dtype_of(outputs[0]).is_complex
            or len(outputs) > 1
            or any(0 in _local_shape(spec, last=True) for spec in plan.inputs)
        ):
            return False
    return True


def _is_divided_alike(specs: list[Spec], may_reshape: bool) -> bool:
    """Parts line up only if the dims that one dim of the mesh divides have the same size."""
    mesh = specs[0].mesh
    for i in range(mesh.ndim):
        divided = [(s, p) for s in specs if type(p := s.placements[i]) is Shard]
        if len({spec.shape[p.dim] for spec, p in divided}) > 1:
            ranks = [
                math.prod(mesh.size(j) for j, q in enumerate(spec.placements) if q == p)
                for spec, p in divided
            ]
            uneven = any(s.shape[p.dim] % n for (s, p), n in zip(divided, ranks, strict=True))
            if uneven or not may_reshape:
                return False
    return True


def _gives_planned_shapes(
    plan: Plan, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], last: bool
) -> bool:
    """Whether the first or the last rank would get results of the shapes that the plan says."""
    wanted = [_local_shape(spec, last) for spec in plan.outputs or () if spec is not None]
    if wanted and all(0 in shape for shape in wanted) and not op.written:
        return True  # That rank has nothing to compute.
    local_tensors = (
        torch.empty(_local_shape(spec, last), dtype=dtype_of(spec), device="meta")
        for spec in plan.inputs
    )
    results = asking_torch(
        run_on_meta, op.op, *replaced((args, kwargs), lambda _: next(local_tensors))
    )
    results = results if isinstance(results, list | tuple) else [results]
    pairs = zip(results, plan.outputs or (), strict=True)
    return [tuple(result.shape) for result, spec in pairs if spec is not None] == wanted


def _local_shape(spec: Spec, last: bool) -> tuple[int, ...]:
    """The shape of the first rank's part, which is the largest, or of the last, the smallest."""
    shape = list(spec.shape)
    for i, p in enumerate(spec.placements):
        if isinstance(p, Shard):
            ranks = spec.mesh.size(i)
            size = -(-shape[p.dim] // ranks)
            shape[p.dim] = max(shape[p.dim] - size * (ranks - 1), 0) if last else size
    return tuple(shape)
