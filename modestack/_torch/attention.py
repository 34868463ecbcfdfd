"""What sharded attention needs of torch's insides."""

from torch.nn.attention import SDPBackend

from modestack._torch import private_names

with private_names():
    from torch import _nested_tensor_from_mask_left_aligned as is_padded_on_the_right
    from torch.nn.attention import _cur_sdpa_kernel_backends

__all__ = ["enabled_backends", "is_padded_on_the_right"]


def enabled_backends() -> tuple[SDPBackend, ...]:
    """What `sdpa_kernel` allows now, in order of priority."""
    return tuple(_cur_sdpa_kernel_backends(with_priority=True))
