"""What kind of call a handler was given, and by whom."""

import modestack as ms
from modestack._callsite import callers
from modestack._torch.dynamo import constant
from modestack._torch.frames import frames


def is_attribute(call: ms.Call) -> bool:
    """Whether the call only reads or sets a property, such as `x.shape`."""
    return getattr(call.func, "__name__", "") in ("__get__", "__set__", "__delete__")


@constant
def caller() -> str:
    """The function that made the call being handled, as "module:name"."""
    return next(
        (f"{module}:{frame.f_code.co_name}" for module, frame in callers(from_handler=True)), ":"
    )


@constant
def inside(package: str, function: str = "") -> bool:
    """Whether code of `package`, or only this function of it, is running, however far out."""
    return any(
        module.startswith(package) and function in ("", frame.f_code.co_name)
        for module, frame in frames()
    )
