"""The line of the user's code that led to a call."""

import sys
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from torch.compiler import is_compiling

from modestack._torch.dynamo import skip_own_frame
from modestack._torch.frames import Frame, frames, line_of, mode_and_function
from modestack._torch.modules import MODULE_CALL

Site = tuple[str, int]
UNKNOWN_LINE = "an unknown line"

_T = TypeVar("_T")

_LIBRARIES = ("torch", "modestack", "contextlib")
_GO_BETWEENS = ("modestack.", "torch.overrides", "torch.utils._contextlib")
_GROUPS, _CALLS = "modestack._dispatch.mode_group", "modestack._dispatch.call"
_HELPERS = 32  # how many frames deep a layer may be when it passes a call on


def caller() -> Site:
    """The user's line that is opening a scope. Every scope asks, so this looks at little."""
    frame = sys._getframe(2)
    while (
        (code := frame.f_code).co_name == "__enter__"
        or (module := frame.f_globals.get("__name__") or "") in {"contextlib", "torch"}
        or ("modestack._" in module and module.startswith("modestack._"))  # `in` is quicker.
    ) and frame.f_back is not None:
        frame = frame.f_back
    return code.co_filename, frame.f_lineno


def where(site: Site | None) -> str | None:
    return None if site is None else f"{site[0]}:{site[1]}"


class SavedLine(NamedTuple):
    """What we need of a frame, without its tensors."""

    f_code: CodeType
    f_globals: dict[str, Any]
    lineno: int


def saved_line() -> SavedLine | None:
    frame = _users_frame(from_handler=False)
    return None if frame is None else SavedLine(frame.f_code, frame.f_globals, line_of(frame))


@skip_own_frame
def called_from(
    line: SavedLine | None, run: object, function: Callable[..., _T], /, *args: Any, **kwargs: Any
) -> _T:
    """Calls `function`. A search through the frames ends here, and takes `line` or `run` instead.

    Beyond a checkpoint's recompute lies the call of `backward`, or on an accelerator nothing.
    """
    return function(*args, **kwargs)


CALLED_FROM = called_from.__code__


def callers(from_handler: bool = False) -> Iterator[tuple[str, Frame]]:
    """The frames that led here, with their modules, less the layers that only passed a call on.

    A layer passes a call on with `proceed`, or by calling the same function again. The second shows
    only further out, at the layer's `__torch_function__`, so frames are held back until then.
    `from_handler` leaves out the handler that asks, which may be a user's subclass of a mode.
    """
    held: list[tuple[str, Frame]] = []
    func: object = None
    entry, passing_on = None, from_handler
    for module, frame in frames():
        code = frame.f_code
        if code.co_name == "__torch_function__":
            inner = func
            cls, func = mode_and_function(frame)
            if func is None or func != inner:
                yield from held
            held, passing_on = [], False
            # A decorator may have put another function in its place.
            entry = getattr(getattr(cls, "__torch_function__", None), "__code__", None)
        elif code is CALLED_FROM and isinstance(frame, FrameType):
            if (line := frame.f_locals["line"]) is not None:
                held.append((line.f_globals.get("__name__") or "", line))
            break
        elif code.co_name == "proceed" and module.startswith("modestack."):
            passing_on = True
        elif not (passing_on or code is entry or module.startswith(_GO_BETWEENS)):
            held.append((module, frame))
            if code.co_name == MODULE_CALL or len(held) > _HELPERS:  # No layer is passing it on.
                yield from held
                held, func = [], None
    yield from held


def _is_users(module: str, frame: Frame) -> bool:
    is_fx_graph = frame.f_code.co_filename.startswith("<eval_with_key>")
    return module.partition(".")[0] not in _LIBRARIES and not is_fx_graph


def _plain_callers_frame() -> FrameType | None:
    """What `callers` would find for a handler, several times sooner. None if the case is not plain.

    It is plain if the call has met only one group of our own modes.
    """
    frame: FrameType | None = sys._getframe(3)
    found, in_handler = None, True
    while frame is not None:
        name = frame.f_code.co_name
        if name == "__torch_function__":
            if not in_handler or frame.f_globals.get("__name__") != _GROUPS:
                return None
            in_handler = False
        elif name == "proceed" and found is None and frame.f_globals.get("__name__") == _CALLS:
            in_handler = True
        elif name == "proceed" or frame.f_code is CALLED_FROM:
            return None
        elif in_handler:
            pass
        elif found is None:
            found = frame if _is_users(frame.f_globals.get("__name__") or "", frame) else None
        elif name == MODULE_CALL:
            break
        frame = frame.f_back
    return found


def _users_frame(from_handler: bool) -> Frame | None:
    if from_handler and not is_compiling() and (frame := _plain_callers_frame()) is not None:
        return frame
    return next((f for module, f in callers(from_handler) if _is_users(module, f)), None)


def _line(frame: Frame | None) -> str:
    """There is no frame of the user's on autograd's device threads, for one."""
    return UNKNOWN_LINE if frame is None else f"{frame.f_code.co_filename}:{line_of(frame)}"


def users_line(from_handler: bool = False) -> str:
    """The innermost line outside torch and modestack that led here, as "file:line"."""
    return _line(_users_frame(from_handler))


def entry_into(module: str) -> tuple[str | None, str]:
    """The outermost running function of `module`, if there is one, and the line that called it."""
    function, users = None, None
    for name, frame in frames():
        if name == module:  # the outermost counts, since users' modes may lie between
            function, users = frame.f_code.co_name, None
        elif users is None and _is_users(name, frame):
            users = frame
    return function, _line(users)


def warn(message: str, category: type[Warning]) -> None:
    """`warnings.warn`, at the user's line. No fixed `stacklevel` finds it from under the modes."""
    frame = _users_frame(from_handler=False) or sys._getframe(1)
    warnings.warn_explicit(
        message,
        category,
        frame.f_code.co_filename,
        line_of(frame),
        module=frame.f_globals.get("__name__") or "<string>",
        registry=frame.f_globals.setdefault("__warningregistry__", {}),
    )
