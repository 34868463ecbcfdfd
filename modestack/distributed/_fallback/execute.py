"""Carrying out a plan: moving the operands, running the operator on the parts, wrapping."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from modestack._torch import dtensor
from modestack._torch.dtensor import Spec
from modestack._torch.operators import Operator
from modestack._torch.sharding_prop import become, dtype_of
from modestack._torch.trees import leaves, replaced
from modestack.distributed._fallback.gathered_views import pass_on
from modestack.distributed._fallback.plan import Plan, spec_on, written_by
from modestack.distributed._fallback.redistribute import (
    has_partials,
    layout_of,
    local_of,
    move,
    reduced,
)
from modestack.distributed._fallback.rng import common_stream, draws


def execute(
    plan: Plan, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], mesh: DeviceMesh
) -> Any:
    tensors = leaves((args, kwargs))
    specs = [spec_on(mesh, tensor) for tensor in tensors]
    local_tensors = [
        move(local_of(t), s, w) for t, s, w in zip(tensors, specs, plan.inputs, strict=True)
    ]
    results = _run(plan, op, args, kwargs, mesh, local_tensors)

    # A written operand may have been moved to run the operator, and then the write went to a copy.
    # It is moved back, and the caller gets its own tensor as the result.
    targets = {id(tensor) for tensor in written_by(op, args, kwargs)}
    owners = {}
    for tensor, spec, wanted, local in zip(tensors, specs, plan.inputs, local_tensors, strict=True):
        if id(tensor) in targets:
            targets.remove(id(tensor))
            owners[id(local)] = tensor
            if plan.outputs is None and isinstance(tensor, DTensor) and local.shape != spec.shape:
                become(tensor, dtensor.wrap(local, spec_on(mesh, local)))  # `out=` was resized.
            elif local is not local_of(tensor):
                local_of(tensor).copy_(move(local, wanted, spec))
            # These count a write in the kernel, which has seen only the part. The count tells
            # autograd that a view needs a new node, or that a saved tensor has changed.
            if op.name.startswith("_foreach_") and isinstance(tensor, DTensor):
                torch.autograd.graph.increment_version(tensor)
            pass_on(tensor)

    def finish(result: object, spec: Spec | None) -> Any:
        if not isinstance(result, Tensor) or result.layout != torch.strided:
            return result
        if id(result) in owners:
            return owners[id(result)]
        if spec is None:
            return dtensor.wrap(result, spec_on(mesh, result))
        return _wrap(result, spec, op)

    # Gathered operands give replicated results, whose shapes may depend on the values.
    if plan.outputs is None:
        return replaced(results, lambda result: finish(result, None))
    if isinstance(results, (list, tuple)):
        return type(results)(finish(r, s) for r, s in zip(results, plan.outputs, strict=True))
    return results if results is None else finish(results, plan.outputs[0])


def _run(
    plan: Plan,
    op: Operator,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    mesh: DeviceMesh,
    local_tensors: list[Tensor],
) -> Any:
    remaining = iter(local_tensors)
    # Some rules change other arguments too, as `view` needs this rank's own shape.
    func, template = plan.rewritten or (op.op, args)
    local_args = replaced(template, lambda _: next(remaining), Spec if plan.rewritten else Tensor)
    local_kwargs = replaced(kwargs, lambda _: next(remaining))
    if draws(op, args, kwargs):
        placements = plan.outputs[0].placements if plan.outputs and plan.outputs[0] else ()
        generator = op.argument("generator", args, kwargs)
        with common_stream(
            mesh, placements, kwargs.get("device") or local_tensors[0].device, generator
        ):
            return func(*local_args, **local_kwargs)
    try:
        return func(*local_args, **local_kwargs)
    except (RuntimeError, IndexError, ValueError):
        # Many kernels refuse an empty operand. The whole was checked when the plan was made, so
        # a rank that holds none of the results has nothing to do, and must not fail alone.
        outputs = [layout_of(spec).local_shape for spec in plan.outputs or () if spec is not None]
        ends_empty = outputs and all(0 in shape for shape in outputs)
        if not ends_empty or op.written or op.is_pointwise:
            raise
    results = [
        spec and local_tensors[0].new_empty(layout_of(spec).local_shape, dtype=dtype_of(spec))
        for spec in plan.outputs or ()
    ]
    return op.as_returned(results)


def _wrap(local: Tensor, spec: Spec, op: Operator) -> Tensor:
    layout = layout_of(spec)
    if layout.simple is layout:
        # Squeezing also drops a dim whose shard has size 1, and an empty result has any shape.
        if local.shape != layout.local_shape and (op.name == "squeeze" or local.numel() == 0):
            local = local.view(layout.local_shape)
        if not op.is_view or local.shape != layout.local_shape:
            return layout.wrap(local)  # It refuses a local tensor of the wrong shape.
    result = dtensor.wrap(local, spec)
    # A result that waits for a reduction reads as one rank's share to `.item()` and the like.
    return reduced(result) if has_partials(spec) and not op.is_view else result
