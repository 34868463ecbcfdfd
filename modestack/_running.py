"""Which `nn.Module` is running, and what it is called.

The answer is read off Python's frames when someone asks. So a model needs no hooks, nothing is left
to undo after an exception, and each thread has its own answer.
"""

import sys
from collections.abc import Callable, Hashable
from functools import partial
from types import FrameType
from typing import Any, TypeVar, cast

from torch.nn import Module

from modestack._callsite import CALLED_FROM, called_from, saved_line
from modestack._torch.modules import MODULE_CALL, module_in

_T = TypeVar("_T")

# A frame cannot be referred to weakly, and a strong reference would keep its tensors. So the frame
# holds its run, among its variables, under a name that no variable can have.
_KEY = "<modestack>"
_ATTACHED_FORWARD = "modestack._attach.forward"


class Names:
    """The names of `root` and of the modules in it. They are listed when first asked for.

    `root` may be a part of a model, in which it is called `prefix`. The model's `named_modules()`
    may then meet a shared module elsewhere first. `elsewhere` maps its name here to that name.
    """

    def __init__(
        self, root: Module, prefix: str = "", elsewhere: dict[str, str] | None = None
    ) -> None:
        self._root = root
        self._prefix = prefix
        self._elsewhere = elsewhere or {}
        self._known: dict[Module, str] = {}

    def of(self, run: "Run") -> str:
        if not self._known:
            found = self._root.named_modules(prefix=self._prefix)
            self._known = {module: self._elsewhere.get(name, name) for name, module in found}
        if run.module not in self._known:
            self._known[run.module] = self._of_unlisted(run)
        return self._known[run.module]

    def _of_unlisted(self, run: "Run") -> str:
        """For a module that is kept in another part of the model, in a plain list, or nowhere."""
        outer = run.outer
        while outer is not None:
            names: dict[Module, str] = {
                module: name for name, module in outer.module.named_modules()
            }
            if names.get(self._root) == self._prefix and run.module in names:
                return names[run.module]
            # Only a model that lies around `root` can have a name that we lack.
            outer = outer.outer if self._prefix else None
        unlisted = f"<{type(run.module).__name__}>"
        if run.outer is None:
            return unlisted
        inside = (name for name, module in run.outer.module.named_modules() if module is run.module)
        return ".".join(filter(None, (self.of(run.outer), next(inside, "") or unlisted)))


class Run:
    """One run of a module: a call of it, or of its `forward`."""

    __slots__ = ("locals", "module", "names", "outer")

    def __init__(self, module: Module, outer: "Run | None") -> None:
        self.module = module
        self.outer = outer
        self.names: Names = Names(module) if outer is None else outer.names
        self.locals: dict[Hashable, Any] = {}

    def copy(self) -> "Run":
        run = Run(self.module, self.outer)
        run.locals.update(self.locals)
        return run


def innermost_run(frame: FrameType | None) -> Run | None:
    """The run that `frame` is a part of."""
    while frame is not None:
        code = frame.f_code
        name = code.co_name
        if name == MODULE_CALL or (name == "forward" and not _follows_call(frame)):
            run: Run | None = frame.f_locals.get(_KEY)
            if run is not None:
                return run
            if (module := module_in(frame)) is not None:
                outer = innermost_run(frame.f_back)
                # One run may pass through several methods of this name, as `super().forward` does.
                if name == "forward" and outer is not None and outer.module is module:
                    return outer
                run = frame.f_locals[_KEY] = Run(module, outer)
                return run
        elif code is CALLED_FROM:
            return cast(Run | None, frame.f_locals["run"])
        frame = frame.f_back
    return None


def _follows_call(frame: FrameType) -> bool:
    """Reading the variables of a `forward` is slow, and its caller usually says as much."""
    caller = frame.f_back
    while caller is not None and caller.f_globals.get("__name__") == _ATTACHED_FORWARD:
        caller = caller.f_back
    return caller is not None and caller.f_code.co_name == MODULE_CALL


def handler_frame() -> FrameType:
    """The frame through which the call that is being handled reached its handler."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if (code := frame.f_code).co_name == "__torch_function__" or code is CALLED_FROM:
            return frame
        frame = frame.f_back
    raise RuntimeError(
        "this call has ended, and with it the record of where it was made: read call.site, "
        "call.module and call.module_name in the handler, and keep the values"
    )


class Origin:
    """The module and the line that are running now, for work that will be done again later."""

    def __init__(self) -> None:
        run = innermost_run(sys._getframe(1))
        self._run = run and run.copy()
        self._line = saved_line()

    def bind(self, function: Callable[..., _T]) -> Callable[..., _T]:
        """`function`, for one call that is to look as if it were made from here."""
        return partial(called_from, self._line, self._run and self._run.copy(), function)
