"""What torch keeps with a tensor, beside its values."""

from torch import Tensor


def write_count(tensor: Tensor) -> int | None:
    """How often its memory has been written in place. Inference mode keeps no count."""
    return None if tensor.is_inference() else tensor._version


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it stands for zeros and has no memory, as the gradient of `sgn` does."""
    return tensor._is_zerotensor()


def keep_hooks(tensor: Tensor) -> None:
    """`swap_tensors` leaves a tensor its tables of hooks, but autograd no longer looks at them."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks
