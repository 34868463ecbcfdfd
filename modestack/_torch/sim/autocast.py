"""`torch.autocast("sim")`: the operators that CUDA casts, cast the way CUDA casts them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modestack._torch import private_names
from modestack._torch.dynamo import skip_frame
from modestack._torch.trees import leaves

with private_names():
    from torch._C import DisableTorchFunction, DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard

KEY = DispatchKeySet(DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]

# The dispatcher knows which operators CUDA casts, but not to what. Those not named here run in
# float32.
_IN_LOWER_PRECISION = frozenset(
    """
    addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear
    matmul mm mv prelu scaled_dot_product_attention _scaled_dot_product_flash_attention
    conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution _convolution
    gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell
    """.split()  # noqa: SIM905
)
_IN_WIDEST_PRECISION = frozenset(
    """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
    """.split()  # noqa: SIM905
)


def _may_cast(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.device.type == "sim"
        and value.is_floating_point()
        and value.dtype != torch.float64
    )


def _cast(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(dtype, item) for item in value]
    return value.to(dtype) if _may_cast(value) else value


def _dtype_for(name: str, args: tuple[Any, ...]) -> torch.dtype:
    lower = torch.get_autocast_dtype("sim")
    if name in _IN_LOWER_PRECISION:
        return lower
    if name in _IN_WIDEST_PRECISION:
        dtypes = (tensor.dtype for tensor in leaves(args) if _may_cast(tensor))
        return functools.reduce(torch.promote_types, dtypes, lower)
    if name == "binary_cross_entropy":
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
            "Pass logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss instead."
        )
    return torch.float32


@skip_frame
def kernel(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with DisableTorchFunction(), _ExcludeDispatchKeyGuard(KEY):
        cast: Callable[[Any], Any] = functools.partial(_cast, _dtype_for(op._opname, args))
        return op(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})
