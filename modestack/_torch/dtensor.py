"""DTensor's insides, without the cost of `from_local` and `to_local`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from modestack._torch import private_names, require_in_source
from modestack._torch.disable import no_torch_dispatch, no_torch_function

with private_names():
    from torch.distributed._composable_state import _get_module_state, _module_state_mapping
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

Spec = DTensorSpec


def make_spec(
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: Sequence[int],
    stride: tuple[int, ...],
    dtype: torch.dtype,
) -> Spec:
    return DTensorSpec(mesh, placements, tensor_meta=TensorMeta(torch.Size(shape), stride, dtype))


def spec_of(tensor: DTensor) -> Spec:
    """Mesh, placements, shape and stride, read without passing through any mode.

    The shape is a plain tuple, not a `torch.Size`, if a compiled graph has made the tensor.
    """
    return tensor._spec


def wrap(local: Tensor, spec: Spec) -> DTensor:
    """A DTensor around `local`. Autograd does not see this."""
    return DTensor(local, spec, requires_grad=False)


def unwrap(tensor: DTensor) -> Tensor:
    """The tensor inside a DTensor. Autograd does not see this."""
    local = tensor._local_tensor
    # An asynchronous redistribution leaves a wrapper that point-to-point calls cannot read.
    return local if type(local) is Tensor or not hasattr(local, "wait") else local.wait()


def alias(tensor: DTensor) -> Tensor:
    """Like `unwrap`, with the DTensor's version counter.

    A write to a DTensor does not count as a write to the tensor inside. Had backward saved that
    one, it would use the changed values where autograd should raise.
    """
    local = unwrap(tensor)
    if type(local) is not Tensor:
        return local.detach()
    with no_torch_function(), no_torch_dispatch():
        result = Tensor.detach(tensor)
        result.data = local
    return result


def inside_fsdp() -> bool:
    """Whether a module given to `fully_shard` is running, forward or backward."""
    for module in _module_state_mapping:
        require_in_source("distributed/fsdp/_fully_shard/_fsdp_state.py", "self._training_state")
        stage = getattr(_get_module_state(module), "_training_state", None)
        if stage is not None and stage.name != "IDLE":
            return True
    return False
