"""What a handler is given."""

# mypy: no-warn-return-any

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Literal

from torch.nn import Module
from typing_extensions import TypeVar

from modestack._callsite import UNKNOWN_LINE, users_line
from modestack._dispatch import under_compile
from modestack._dispatch.device_mode import pass_on
from modestack._functions.arguments import (
    Location,
    Shape,
    has_argument,
    locate,
    locate_for_any_types,
    locations,
    outline,
    translated,
)
from modestack._functions.variants import shared_name
from modestack._records import ModeRecord
from modestack._running import Run, handler_frame, innermost_run
from modestack._torch.dynamo import break_graph, constant, is_dynamo_compiling
from modestack._torch.function_modes import modes_apply, pops, push
from modestack._torch.names import name_of

if TYPE_CHECKING:
    from modestack._dispatch.mode_group import ModeGroup

# A call may return anything. Unlike `Any`, this becomes the type that the handler is declared to
# return, so that `mypy --strict` accepts `return call.proceed()`.
_Result = TypeVar("_Result", default=Any)


class Call:
    """One call of a torch function: `func`, `args` and `kwargs` are as the caller wrote them.

    Names are those of the function given to `@handles`, whichever variant was called. In
    `fallback` they are those of `func`.
    """

    __slots__ = ("_below", "_handled", "_record", "_run", "args", "func", "kwargs")

    def __init__(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        handled: Callable[..., Any],
        below: "ModeGroup | None",
        record: ModeRecord | None = None,
    ) -> None:
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self._handled = handled
        self._below = below
        self._record = record
        self._run: Run | Literal[False] | None = False  # It is False until someone asks.

    def __repr__(self) -> str:
        shown = [type(a).__name__ for a in self.args] + [f"{k}=..." for k in self.kwargs]
        return f"Call({name_of(self.func)}({', '.join(shown)}))"

    def __getitem__(self, name: str) -> Any:
        """The argument of this name, or its default. None if this overload has neither."""
        how, where, default, encoding, _ = self._locate(name)
        if how == "at" and not encoding:
            return self.args[where]
        if how == "unset" or how == "absent":
            return default.copy() if isinstance(default, (list, dict)) else default
        value = self._fetch(how, where)
        if _counts_from_end(name, value, encoding):
            return value + len(self["weight"])
        return translated(value, encoding)

    def __contains__(self, name: str) -> bool:
        """Whether the function has an argument of this name, be it given in this call or not."""
        return has_argument(self._handled, name)

    def get(self, name: str, default: Any = None) -> Any:
        """`call[name]`, or `default` if the function has no such argument."""
        return self[name] if has_argument(self._handled, name) else default

    @property
    def name(self) -> str:
        """What all variants and in-place forms are called: "add" for `x + y` and for `x += y`."""
        return shared_name(self.func)

    @property
    def site(self) -> str:
        """The innermost line outside torch and modestack that led to the call, as "file:line"."""
        if not is_dynamo_compiling():
            handler_frame()
        site = _site()
        if is_dynamo_compiling() and site == UNKNOWN_LINE:
            break_graph()  # The line lies outside the graph, and may differ at the next call.
        return site

    @property
    def module(self) -> Module | None:
        """The innermost module that is running, or None."""
        run = self._innermost_run()
        return None if run is None else run.module

    @property
    def module_name(self) -> str | None:
        """The name of `module` in the model given to `attach`, or else in the outermost module."""
        run = self._innermost_run()
        if run is None:
            return None
        return ((self._record and self._record.names) or run.names).of(run)

    @property
    def module_locals(self) -> dict[Hashable, Any] | None:
        """A dict that lasts for this run of `module`, and that all modes share.

        A checkpoint's recompute starts from a shallow copy, made when the checkpoint began.
        """
        run = self._innermost_run()
        return None if run is None else run.locals

    def _innermost_run(self) -> Run | None:
        if is_dynamo_compiling():
            break_graph()  # One graph may serve many modules, such as each layer of a transformer.
        if self._run is False:
            self._run = innermost_run(handler_frame())
        return self._run

    def proceed(self, /, **changes: Any) -> _Result:  # type: ignore[type-var]
        """Passes the call on to the layers below, with these arguments changed."""
        if changes:
            func, args, kwargs = self._changed(changes)
        else:
            func, args, kwargs = self.func, self.args, self.kwargs
        below = self._below
        if is_dynamo_compiling() and (below is None or not modes_apply()):
            return under_compile.call(func, args, kwargs)
        if modes_apply():
            if below is None:
                return pass_on(func, args, kwargs)
            for top in pops:
                try:
                    if top is below:
                        return below.__torch_function__(func, None, args, kwargs)
                finally:
                    push(top)
                break  # The handler has opened a scope of its own.
        return func(*args, **kwargs) if kwargs else func(*args)

    def redirect(self, function: Callable[..., _Result]) -> _Result:
        """Calls `function` instead, as if it were the function given to `@handles`."""
        if self.func == self._handled:  # property getters are equal, never identical
            return function(*self.args, **self.kwargs)
        args, kwargs, extra = self._as_handled({})
        if extra == ["inplace"]:  # autograd may need the input as it was
            return args[0].copy_(function(args[0].clone(), *args[1:], **kwargs))
        self._refuse(extra)
        return function(*args, **kwargs)

    def _locate(self, name: str) -> Location:
        # To list the types takes longer than all the rest, and seldom changes the answer.
        found = None
        if not is_dynamo_compiling():
            key: tuple[Any, ...] = self._handled, self.func, name, len(self.args)
            if self.kwargs:
                key += tuple(self.kwargs)
            try:
                found = locations[key]
            except (KeyError, TypeError):
                found = locate_for_any_types(*key)
        return found or locate(self._handled, self.func, self._shape(), name)

    def _shape(self) -> Shape:
        kwargs = self.kwargs
        types = tuple([type(value) for value in self.args])
        if not kwargs:
            return types, (), ()
        return types, tuple(kwargs), tuple([type(value) for value in kwargs.values()])

    def _fetch(self, how: str, where: Any) -> Any:
        if how == "at":
            return self.args[where]
        if how == "keyword":
            return self.kwargs[where]
        if how == "from":
            return tuple(self.args[where:])
        return {keyword: self.kwargs[keyword] for keyword in where}

    def _changed(self, changes: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The function to call and its arguments."""
        args, kwargs = [*self.args], {**self.kwargs}
        for name in changes:
            value = changes[name]
            how, where, default, _, encoding = self._locate(name)
            if encoding:
                if _counts_from_end(name, value, encoding):
                    value += len(changes["weight"] if "weight" in changes else self["weight"])
                value = translated(value, encoding)
            if how == "at":
                args[where] = value
            elif how == "from":
                args[where:] = value if isinstance(value, (list, tuple)) and value else [value]
            elif how == "others":
                kwargs = {**{k: v for k, v in kwargs.items() if k not in where}, **value}
            elif how == "keyword":
                kwargs[where] = value
            elif _is_default(value, default):
                continue
            elif how == "unset":
                kwargs[where] = value
            else:  # this variant cannot say it, but the handled function can
                new_args, new_kwargs, extra = self._as_handled(changes)
                self._refuse(extra)
                return self._handled, new_args, new_kwargs
        return self.func, tuple(args), kwargs

    def _as_handled(
        self, changes: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], list[str]]:
        """The arguments for the handled function, and the keys of those that it cannot take."""
        names = tuple(changes)
        positional, keywords, extra = outline(self._handled, self.func, self._shape(), names)
        args = tuple([changes[n] if n in changes else self[n] for n in positional])
        kwargs = {n: changes[n] if n in changes else self[n] for n in keywords}
        lost = [key for at, default, key in extra if not _is_default(self._fetch(*at), default)]
        return args, kwargs, lost

    def _refuse(self, extra: list[str]) -> None:
        if extra:
            raise ValueError(
                f"this call of {name_of(self.func)} cannot be made as one of "
                f"{name_of(self._handled)}, which has no argument {', '.join(extra)}. "
                f"Handle {name_of(self.func)} instead."
            )


@constant
def _site() -> str:
    return users_line(from_handler=True)


def _counts_from_end(name: str, value: Any, encoding: Any) -> bool:
    """`F.embedding` takes a negative `padding_idx`. To the operator, -1 means none."""
    return name == "padding_idx" and (None, -1) in encoding and value is not None and value < 0


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) and value == default)
