"""Looking at a tensor from inside a handler."""

from torch import Tensor

from modestack._torch import private_names

with private_names():
    from torch._C import _get_dispatch_mode, _TorchDispatchModeKey
    from torch._C import _is_tracing as jit_tracing
    from torch._subclasses.fake_tensor import is_fake

__all__ = ["has_values", "jit_tracing"]


def has_values(tensor: Tensor) -> bool:
    """Whether `tensor` can be read. None can while a tracer, or `FakeTensorMode`, is at work."""
    modes = _TorchDispatchModeKey.FAKE, _TorchDispatchModeKey.PROXY
    if jit_tracing() or any(map(_get_dispatch_mode, modes)):
        return False
    return not (tensor.is_meta or (type(tensor) is not Tensor and is_fake(tensor)))
