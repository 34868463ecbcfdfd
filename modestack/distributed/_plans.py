"""Deciding how an operator can run on shards. Deciding sends no message, and all ranks agree."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from modestack._torch import shards
from modestack._torch.operators import Operator, OpOverload
from modestack._torch.propagation import ask_dtensor, placed
from modestack._torch.shards import Spec
from modestack.distributed._arguments import leaves, replaced
from modestack.distributed._proven import ELEMENTWISE, PROVEN, PROVEN_PREFIXES

_MAX_PLANS = 16384


class Plan(NamedTuple):
    """Place the tensors as `inputs`, run the operator on the parts, and get `outputs`."""

    inputs: list[Spec]
    # One for each result, or None for those that are not tensors. None itself means that the
    # inputs are whole, so that the results are too.
    outputs: Sequence[Spec | None] | None
    # An operator and positional arguments to call instead, with specs where the tensors go.
    rewritten: tuple[OpOverload, Sequence[Any]] | None = None


def spec_on(mesh: DeviceMesh, tensor: Tensor) -> Spec:
    """A DTensor's spec. A plain tensor counts as replicated over `mesh`."""
    if isinstance(tensor, DTensor):
        return shards.spec_of(tensor)
    whole = (Replicate(),) * mesh.ndim
    return shards.make_spec(mesh, whole, tensor.shape, tensor.stride(), tensor.dtype)


def is_whole(spec: Spec) -> bool:
    return all(type(placement) is Replicate for placement in spec.placements)


def gathering(specs: list[Spec]) -> Plan:
    """The plan that is right for every operator."""
    return Plan([s if is_whole(s) else placed(s, [Replicate()] * s.mesh.ndim) for s in specs], None)


def written_by(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return leaves([op.argument(name, args, kwargs) for name in op.written]) if op.written else []


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


_plans: dict[Any, Plan | None] = {}


def plan_for(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], mesh: DeviceMesh
) -> Plan | None:
    """How to run a call without making everything whole, or None if no way is known to be right."""
    # An optimizer's scalars change on every step, and cannot change these operators' plans.
    by_type = op.is_pointwise or op.name.startswith(PROVEN_PREFIXES)

    def key_of(value: Any) -> Any:
        if isinstance(value, DTensor):
            return shards.spec_of(value)
        if isinstance(value, Tensor):
            return value.shape, value.stride(), value.dtype
        if isinstance(value, (list, tuple)):
            return tuple(map(key_of, value))
        if isinstance(value, torch.Generator) or (by_type and isinstance(value, (int, float))):
            return type(value)
        return type(value), value

    key = op, id(mesh), key_of(args), tuple(kwargs), key_of(tuple(kwargs.values()))
    try:
        return _plans[key]
    except KeyError:
        pass
    except TypeError:  # a custom operator's argument that cannot be hashed
        return _decide(op, args, kwargs, mesh)
    if len(_plans) >= _MAX_PLANS:
        _plans.clear()
    plan = _plans[key] = _decide(op, args, kwargs, mesh)
    return plan


def _decide(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], mesh: DeviceMesh
) -> Plan | None:
    specs = [spec_on(mesh, tensor) for tensor in leaves((args, kwargs))]
    name = op.name.removesuffix("_")
    elementwise = op.is_pointwise or (op.namespace == "aten" and name in ELEMENTWISE)
    # A rule for an operator outside torch was written for it, by someone who needs it.
    proven = name in PROVEN or name.startswith(PROVEN_PREFIXES)
    proven |= op.namespace not in ("aten", "prims")
    try:
        with shards.without_dispatch_modes():
            if elementwise and not op.is_view and all(map(_is_simple, specs)):
                plan = _elementwise(op, args, kwargs, specs)
            elif (elementwise or proven) and not op.is_random and not op.has_out:
                plan = _by_dtensor(op, args, kwargs, mesh, specs)
            else:
                return None
    except Exception:  # no rule, or bad arguments, of which the operator itself will complain
        return None
    return plan if _is_sound(plan, op, args, kwargs, specs) else None


def _elementwise(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], specs: list[Spec]
) -> Plan:
    """Shards every operand as the one that is written, or else as the largest sharded one."""
    meta_args, meta_kwargs = replaced((args, kwargs), on_meta)
    if "device" in meta_kwargs:
        meta_kwargs["device"] = torch.device("meta")
    meta_kwargs.pop("pin_memory", None)
    results = leaves(op.op(*meta_args, **meta_kwargs))
    mesh, shape = specs[0].mesh, results[0].shape
    leaders = [spec_on(mesh, tensor) for tensor in written_by(op, args, kwargs)]
    leaders = leaders or sorted(specs, key=lambda spec: -spec.shape.numel())
    placements: list[Placement] = [Replicate()] * mesh.ndim
    for spec in reversed(leaders):
        shift = len(shape) - len(spec.shape)
        for i, p in enumerate(spec.placements):
            if type(p) is Shard and spec.shape[p.dim] == shape[p.dim + shift]:
                placements[i] = Shard(p.dim + shift)
    return Plan(
        [placed(spec, broadcast_from(placements, shape, spec.shape)) for spec in specs],
        [shards.make_spec(mesh, tuple(placements), shape, r.stride(), r.dtype) for r in results],
    )


def broadcast_from(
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
        (args, kwargs), lambda t: t if isinstance(t, DTensor) else shards.wrap(t, spec_on(mesh, t))
    )
    outputs, wanted_args, other_op = ask_dtensor(op.op, args, kwargs)
    wanted = leaves(wanted_args, Spec) + [shards.spec_of(t) for t in leaves(kwargs)]
    return Plan(
        [placed(spec, want.placements) for spec, want in zip(specs, wanted, strict=True)],
        outputs if isinstance(outputs, (list, tuple)) else [outputs],
        None if other_op is None else (other_op, wanted_args),
    )


def _is_sound(
    plan: Plan, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], specs: list[Spec]
) -> bool:
    """Rules out the ways in which a rule that is right for even shards can go wrong."""
    outputs = [spec for spec in plan.outputs or () if spec is not None]
    # DTensor counts a mask as indexing one dim, however many it has.
    indices = leaves(op.argument("indices", args, kwargs))
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        return False
    if all(map(_is_simple, specs)) and not all(map(_is_simple, plan.inputs)):
        return False
    given = {placement for spec in specs for placement in spec.placements}
    for spec in outputs:
        for p in spec.placements:
            if type(p) in (Shard, Replicate) or p in given:
                continue
            if not isinstance(p, Partial) or op.written or p.reduce_op == "avg":
                return False
            # Only a sum has an answer for no elements at all.
            if p != Partial("sum") and any(map(_has_empty_shard, plan.inputs)):
                return False
    if op.has_out and outputs:
        return all(t.shape == outputs[0].shape for t in written_by(op, args, kwargs))
    return True


def _is_simple(spec: Spec) -> bool:
    return all(type(placement) in (Shard, Replicate) for placement in spec.placements)


def _has_empty_shard(spec: Spec) -> bool:
    last = list(spec.shape)  # the shape of the last rank's part, which is the smallest
    for i, p in enumerate(spec.placements):
        if isinstance(p, Shard):
            ranks = spec.mesh.size(i)
            last[p.dim] = max(last[p.dim] - -(-last[p.dim] // ranks) * (ranks - 1), 0)
    return 0 in last
