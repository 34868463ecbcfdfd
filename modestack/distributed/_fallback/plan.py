"""A plan: how one call of an operator runs on the ranks' parts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from modestack._torch import dtensor
from modestack._torch.dtensor import Spec
from modestack._torch.operators import Operator, OpOverload
from modestack._torch.sharding_prop import placed
from modestack._torch.trees import leaves


class Plan(NamedTuple):
    """Place the tensors as `inputs`, run the operator on the parts, and get `outputs`."""

    inputs: list[Spec]
    # One for each result, or None for those that are not tensors. None itself means that the
    # inputs are whole, so that the results are too.
    outputs: Sequence[Spec | None] | None
    # An operator and positional arguments to call instead, with specs where the tensors go.
    rewritten: tuple[OpOverload, Sequence[Any]] | None = None


def spec_on(mesh: DeviceMesh, tensor: Tensor) -> Spec:
    """A DTensor's spec. A regular tensor counts as replicated over `mesh`."""
    if isinstance(tensor, DTensor):
        return dtensor.spec_of(tensor)
    whole = (Replicate(),) * mesh.ndim
    return dtensor.make_spec(mesh, whole, tensor.shape, tensor.stride(), tensor.dtype)


def is_replicated_spec(spec: Spec) -> bool:
    return all(type(placement) is Replicate for placement in spec.placements)


def is_simple(spec: Spec) -> bool:
    return all(type(placement) in (Shard, Replicate) for placement in spec.placements)


def gathering(specs: list[Spec]) -> Plan:
    """The plan that is right for every operator."""
    return Plan(
        [s if is_replicated_spec(s) else placed(s, [Replicate()] * s.mesh.ndim) for s in specs],
        None,
    )


def written_by(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return leaves([op.argument(name, args, kwargs) for name in op.written]) if op.written else []
