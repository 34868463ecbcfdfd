"""Deciding how an operator can run on shards. Deciding sends no message, and all ranks agree."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from modestack._torch import dtensor
from modestack._torch.dispatch_modes import without_dispatch_modes
from modestack._torch.dtensor import Spec
from modestack._torch.operators import Operator
from modestack._torch.sharding_prop import ask_dtensor, placed
from modestack._torch.trees import leaves, replaced
from modestack.distributed._base.cache import BoundedCache
from modestack.distributed._base.dry_run import Refused, asking_torch, check_arguments, run_on_meta
from modestack.distributed._fallback.plan import Plan, is_simple, spec_on, written_by
from modestack.distributed._fallback.plan_checks import RESHAPES, is_valid
from modestack.distributed._fallback.redistribute import has_partials
from modestack.distributed._fallback.tested_ops import BY_SAMPLE, ELEMENTWISE, FOR_EACH, TESTED

_T = TypeVar("_T")

# Their dims are those of the result, not of the first operand.
_ADD_A_DIM = {"diag_embed", "select_backward", "stack", "unsqueeze"}


_answers = BoundedCache(16384)
_log = logging.getLogger("modestack.distributed")


def plan_for(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], mesh: DeviceMesh
) -> Plan | None:
    """How to run a call without making everything whole, or None if no way is known to be right."""
    return _remembered(lambda: _decide(op, args, kwargs, mesh), id(mesh), op, args, kwargs)


def checked(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`check_arguments`, whose meta kernels can cost more than the call itself."""
    return _remembered(lambda: check_arguments(op.op, args, kwargs), None, op, args, kwargs)


def _remembered(
    find: Callable[[], _T],
    scope: int | None,
    op: Operator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> _T:
    # An optimizer's scalars change on every step, and cannot change these operators' plans.
    by_type = op.is_pointwise or op.name.startswith(FOR_EACH)

    def key_of(value: object) -> object:
        if isinstance(value, DTensor):
            return dtensor.spec_of(value)
        if isinstance(value, (list, tuple)):
            return tuple(map(key_of, value))
        if isinstance(value, Tensor):
            return value.shape, value.stride(), value.dtype
        if (by_type and isinstance(value, (int, float))) or type(value) is torch.Generator:
            return type(value)
        return type(value), value

    return _answers.get((scope, op, key_of(args), key_of(tuple(kwargs.items()))), find)


def _decide(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], mesh: DeviceMesh
) -> Plan | None:
    specs = [spec_on(mesh, tensor) for tensor in leaves((args, kwargs))]
    name = op.name.removesuffix("_")
    elementwise = op.is_pointwise or (op.namespace == "aten" and name in ELEMENTWISE)
    # A rule for an operator from outside torch is its author's to vouch for.
    tested = name in TESTED or name.startswith(FOR_EACH) or op.namespace not in ("aten", "prims")
    if any(map(has_partials, specs)) and not op.is_view:
        return None  # This is a write to a tensor that is still to be reduced.
    if op.name in RESHAPES and 0 in specs[0].shape:
        return None  # DTensor's rule can loop for ever
    try:
        with without_dispatch_modes():
            if elementwise and not op.is_view and all(map(is_simple, specs)):
                return _elementwise(op, args, kwargs, specs)
            if name in BY_SAMPLE and not op.has_out and all(map(_divides_only_batch, specs)):
                return _by_sample(op, args, kwargs, specs)
            if (elementwise or tested) and not op.is_random and not op.has_out:
                plan = _by_dtensor(op, args, kwargs, mesh, specs)
                return plan if is_valid(plan, op, args, kwargs, specs) else None
    except Refused as refusal:
        # There is no rule or no meta kernel, or else the operator itself will complain.
        _log.debug("No plan for %s: %r", op.op, refusal.__cause__)
    return None


def _elementwise(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], specs: list[Spec]
) -> Plan | None:
    """Shards every operand as the one that is written, or else as the largest sharded one."""
    results = leaves(asking_torch(run_on_meta, op.op, args, kwargs))
    mesh, shape = specs[0].mesh, results[0].shape
    leaders = [spec_on(mesh, tensor) for tensor in written_by(op, args, kwargs)]
    if any(spec.shape != shape for spec in leaders) or results[0].layout != torch.strided:
        return None  # `out=` would have to be resized, or the result cannot be sharded
    # Later assignments win, so going in reverse lets the first leader decide. A dim that is
    # broadcast has size 1 in the operand, and says nothing of how to divide the result.
    leaders = leaders or sorted(specs, key=lambda spec: -math.prod(spec.shape))
    placements: list[Placement] = [Replicate()] * mesh.ndim
    for spec in reversed(leaders):
        shift = len(shape) - len(spec.shape)
        for i, p in enumerate(spec.placements):
            if type(p) is Shard and spec.shape[p.dim] == shape[p.dim + shift]:
                placements[i] = Shard(p.dim + shift)
    return Plan(
        [placed(spec, _broadcast_from(placements, shape, spec.shape)) for spec in specs],
        [dtensor.make_spec(mesh, tuple(placements), shape, r.stride(), r.dtype) for r in results],
    )


def _divides_only_batch(spec: Spec) -> bool:
    return all(p in (Shard(0), Replicate()) for p in spec.placements)


def _by_sample(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], specs: list[Spec]
) -> Plan:
    """Divides every operand's batch wherever any is divided. torch 2.11 has no rule for these."""
    mesh = specs[0].mesh
    placements = tuple(
        Shard(0) if Shard(0) in along else Replicate()
        for along in zip(*(spec.placements for spec in specs), strict=True)
    )
    results = asking_torch(run_on_meta, op.op, args, kwargs)
    outputs = [
        None if r is None else dtensor.make_spec(mesh, placements, r.shape, r.stride(), r.dtype)
        for r in (results if isinstance(results, tuple) else [results])
    ]
    return Plan([placed(spec, placements) for spec in specs], outputs)


def _broadcast_from(
    placements: Sequence[Placement], shape: Sequence[int], operand: Sequence[int]
) -> list[Placement]:
    """How to place an operand that is broadcast to a tensor of this shape and these placements."""
    shift = len(shape) - len(operand)
    return [
        Shard(p.dim - shift)
        if type(p) is Shard and p.dim >= shift and operand[p.dim - shift] == shape[p.dim]
        else Replicate()
        for p in placements
    ]


def _by_dtensor(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], mesh: DeviceMesh, specs: list[Spec]
) -> Plan:
    args, kwargs = replaced(
        (args, kwargs),
        lambda t: t if isinstance(t, DTensor) else dtensor.wrap(t.detach(), spec_on(mesh, t)),
    )
    args, kwargs = _with_positive_dims(op, args, kwargs, len(specs[0].shape))
    outputs, wanted_args, other_op = asking_torch(ask_dtensor, op.op, args, kwargs)
    wanted = leaves(wanted_args, Spec) + [dtensor.spec_of(t) for t in leaves(kwargs)]
    return Plan(
        [placed(spec, want.placements) for spec, want in zip(specs, wanted, strict=True)],
        outputs if isinstance(outputs, (list, tuple)) else [outputs],
        None if other_op is None else (other_op, wanted_args),
    )


def _with_positive_dims(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], ndim: int
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Some rules look for the sharded dim among the dims as written, and miss -1 and "all"."""
    ndim += op.name in _ADD_A_DIM
    if op.namespace != "aten" or not ndim:
        return args, kwargs
    for name in ("dim", "dims", "dim0", "dim1", "dim2"):
        dims = op.argument(name, args, kwargs)
        # For a reduction, which is what has `keepdim`, an empty list means every dim.
        if dims == [] and op.argument("keepdim", args, kwargs) is not None:
            dims = list(range(ndim))
        if dims is not None:
            dims = replaced(dims, lambda dim: dim + ndim if -ndim <= dim < 0 else dim, int)
            args, kwargs = op.with_argument(name, dims, args, kwargs)
    return args, kwargs
