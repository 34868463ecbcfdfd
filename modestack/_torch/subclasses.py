"""What kind of subclass a tensor is of, and which of torch's two protocols that takes part in."""

import sys

from torch import Tensor

from modestack._torch import private_names

with private_names():
    from torch._C import _disabled_torch_function_impl
    from torch._C import _is_torch_function_enabled as subclass_functions_apply

__all__ = ["has_own_function", "is_dtensor", "is_wrapper", "subclass_functions_apply"]


def has_own_function(cls: type[Tensor]) -> bool:
    """Whether torch calls the class's `__torch_function__`, as it does not `Parameter`'s."""
    return cls is not Tensor and cls.__torch_function__ is not _disabled_torch_function_impl


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class runs operators itself, so that its own memory may hold no values."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_dtensor(tensor: Tensor) -> bool:
    """Importing DTensor takes a while, and until someone has, no tensor is one."""
    module = None if type(tensor) is Tensor else sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)
