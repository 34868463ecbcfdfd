from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

CURRENT_DEVICE: torch.device | None

def _device_constructors() -> set[Callable[..., Any]]: ...

class DeviceContext(TorchFunctionMode):
    device: torch.device
    prev_mode: DeviceContext | None
    def __init__(self, device: str | int | torch.device) -> None: ...
    def __enter__(self) -> Any: ...
    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
        /,
    ) -> None: ...
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = ...,
        kwargs: dict[str, Any] | None = ...,
    ) -> Any: ...
