"""Asking DTensor how it would run an operator, and moving its data, below autograd."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from modestack._torch import private_names
from modestack._torch.dtensor import Spec
from modestack._torch.operators import OpOverload

with private_names():
    from torch._C import _meta_in_tls_dispatch_include, _set_meta_in_tls_dispatch_include
    from torch.distributed.tensor._redistribute import redistribute_local_tensor
    from torch.utils._mode_utils import no_dispatch

    _dispatcher = DTensor._op_dispatcher
    _propagate = _dispatcher.sharding_propagator.propagate_op_sharding_non_cached


def ask_dtensor(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Sequence[Any], OpOverload | None]:
    """DTensor's rule for a call whose tensors are all DTensors. Raises if it has none.

    Returns the outputs' specs, and the positional arguments with the spec that each tensor must
    have in its place. The last item is None, unless the rule rewrites other arguments too: then
    it is the operator to call with them.
    """
    schema = _dispatcher.unwrap_to_op_info(op, tuple(args), kwargs).schema
    assert schema is not None
    # The cached lookup leaves out of its key some arguments on which the answer depends.
    rule = _propagate(schema)
    wanted = rule.redistribute_schema if rule.needs_redistribute else None
    if wanted is None:
        return rule.output_spec, schema.args_schema, None
    rewrites = rule.use_val_from_redistribute_schema
    return rule.output_spec, wanted.args_schema, wanted.op if rewrites else None


def placed(spec: Spec, placements: Sequence[Placement]) -> Spec:
    return Spec(spec.mesh, tuple(placements), tensor_meta=spec.tensor_meta)


def dtype_of(spec: Spec) -> torch.dtype:
    assert spec.tensor_meta is not None
    return spec.tensor_meta.dtype


def redistribute(local: Tensor, source: Spec, target: Spec, mesh: DeviceMesh) -> Tensor:
    """The messages travel on the groups of `mesh`, which has the shape of the specs' own."""
    if mesh is not source.mesh:
        source, target = (dataclasses.replace(spec, mesh=mesh) for spec in (source, target))
    # Collectives read raw memory, and would miss a lazy conjugation.
    return redistribute_local_tensor(local.resolve_conj().resolve_neg(), source, target)


def take_local(tensor: DTensor, other: DTensor) -> None:
    """Gives `tensor` the data and placements of `other`, whose shape it must be given too."""
    tensor._local_tensor, tensor._spec = other._local_tensor, other._spec


def become(tensor: DTensor, other: DTensor) -> None:
    """Gives `tensor` the data, shape and placements of `other`."""
    take_local(tensor, other)
    # The wrapper has no memory behind it, so only the meta kernel may touch its geometry.
    with no_dispatch():
        before = _meta_in_tls_dispatch_include()
        _set_meta_in_tls_dispatch_include(True)
        try:
            torch.ops.aten.set_.source_Storage_storage_offset(
                tensor, other.untyped_storage(), 0, other.shape, other.stride()
            )
        finally:
            _set_meta_in_tls_dispatch_include(before)
