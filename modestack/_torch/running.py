"""Whether a part of torch is running. No argument tells a mode that a call comes from one."""

from modestack._torch.dynamo import constant
from modestack._torch.frames import frames


@constant
def inside(package: str, function: str = "") -> bool:
    """Whether code of `package`, or only this function of it, is running, however far out."""
    return any(
        module.startswith(package) and function in ("", frame.f_code.co_name)
        for module, frame in frames()
    )
