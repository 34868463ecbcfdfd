"""Which of torch's two protocols a subclass of Tensor takes part in."""

from torch import Tensor

from modestack._torch import private_names

with private_names():
    from torch._C import _disabled_torch_dispatch_impl, _disabled_torch_function_impl
    from torch._C import _is_torch_function_enabled as subclass_functions_apply

__all__ = ["has_own_function", "is_wrapper", "subclass_functions_apply"]


def has_own_function(cls: type[Tensor]) -> bool:
    """Whether torch calls the class's `__torch_function__`, as it does not `Parameter`'s."""
    return cls is not Tensor and cls.__torch_function__ is not _disabled_torch_function_impl


def is_wrapper(cls: type[Tensor]) -> bool:
    """Whether the class runs operators itself, so that its own memory may hold no values."""
    return cls.__torch_dispatch__ is not _disabled_torch_dispatch_impl
