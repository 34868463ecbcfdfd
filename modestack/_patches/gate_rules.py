"""What the native module asks of Python when it takes a call past our entries."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._devices.error_notes import note_mismatch
from modestack._devices.factories import apply_device, keywords_for
from modestack._devices.resolve import CPU, META
from modestack._dispatch.device_mode import WATCHED, DeviceMode
from modestack._dispatch.mode_group import ModeGroup
from modestack._torch.dynamo import skip_frame
from modestack._torch.function_modes import DeviceContext, call_under
from modestack._torch.gates import Rules

_ON_CPU, _ON_META = {"device": CPU}, {"device": META}


@skip_frame
def factory_keywords(entry: DeviceContext, kwargs: dict[str, Any] | None) -> dict[str, Any] | None:
    # A scope that ended while torch held its entry has a closed record, or else a bypass.
    if isinstance(entry, DeviceMode):
        if (innermost := entry.innermost) is not None and innermost.closed:
            return None
    elif "__torch_function__" in entry.__dict__:
        return None
    device = entry.device
    if kwargs is None:  # The rule then has more to decide only for an accelerator.
        if device is CPU:
            return _ON_CPU
        if device is META:
            return _ON_META
    return keywords_for(device, kwargs)


@skip_frame
def to_device(
    entry: DeviceContext, func: Callable[..., Any], _: object, /, *args: Any, **kwargs: Any
) -> Any:
    return entry.__torch_function__(func, (), args, kwargs)


class _Fails(TorchFunctionMode):
    def __init__(self, error: BaseException) -> None:
        self.error = error

    @override
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> NoReturn:
        raise self.error


@skip_frame
def on_error(
    error: BaseException,
    entries: list[TorchFunctionMode],
    factory: Callable[..., Any] | None = None,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> None:
    if not isinstance(error, Exception):
        return
    if factory is not None:
        # Torch refuses bad arguments before any mode adds `device=` to them, and its message lists
        # them. So the call goes down the stack after all, to meet the error instead of running.
        fails = _Fails(error)
        try:
            call_under([fails, *entries], factory, *args, **(kwargs or {}))
        except BaseException:
            # The traceback holds this frame. In a cycle, it would keep the callers' tensors alive
            # after the program had caught, say, an out-of-memory error.
            del error, fails.error
            raise
    for entry in entries:
        if isinstance(entry, DeviceContext) and "__torch_function__" not in vars(entry):
            note_mismatch(error, entry)


GATE_RULES = Rules(
    unwanted=vars(ModeGroup)["unwanted"],
    device_handler=DeviceMode.__torch_function__,
    watched=WATCHED,
    factories={func for func, rule in WATCHED.items() if rule is apply_device},
    factory_keywords=factory_keywords,
    to_device=to_device,
    on_error=on_error,
)
