"""Getting to see the work of `nn.SyncBatchNorm`, whose `autograd.Function` reaches no mode."""

from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import DTensor
from torch.nn.modules import batchnorm

from modestack._torch import private_names


def redirect_sync_batch_norm(replacement: Callable[..., Any]) -> None:
    """From now on, `replacement` gets the function's arguments whenever the input is a DTensor.

    It may return NotImplemented, and then torch's function runs.
    """
    with private_names():
        original: Any = batchnorm.sync_batch_norm  # type: ignore[attr-defined]

    class SyncBatchNorm(original):  # type: ignore[misc]
        @staticmethod
        def apply(*args: Any) -> Any:
            result = replacement(*args) if isinstance(args[0], DTensor) else NotImplemented
            return original.apply(*args) if result is NotImplemented else result

    vars(batchnorm)["sync_batch_norm"] = SyncBatchNorm
