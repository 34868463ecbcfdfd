"""Replacing the result at an address."""

import contextlib
import copy
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor
from typing_extensions import override

import modestack as ms
from modestack._callsite import warn
from modestack._patterns import matcher
from modestack._torch.autograd import in_function_forward
from modestack._torch.checkpoints import uncarried_checkpoint, uncarried_composable_checkpoint
from modestack._torch.custom_functions import differentiated_function, is_foreign_checkpoint
from modestack._torch.disable import no_torch_function
from modestack._torch.dynamo import break_graph, is_dynamo_compiling
from modestack._torch.function_modes import in_backward
from modestack._torch.trees import leaves, replaced
from modestack.modes._addresses import Addresses, nearest, uncounted
from modestack.modes._results import given_by, mapped, shaped_like, written
from modestack.modes._trace import Trace

_CALL_NAME = re.compile(r".*:(\w+)\[[^:]*")
_REMEMBERED = 10_000  # This many addresses are remembered, to suggest the nearest.
# In place, these change the tensor itself and not its values, so a copy cannot stand in for it.
_RESHAPING = (
    *("as_strided", "detach", "rename", "requires_grad", "resize", "resize_as", "set"),
    *("share_memory", "squeeze", "t", "transpose", "unsqueeze"),
)

_Function = Callable[[Any], Any]


class Patch(ms.Mode):
    """The result at each address becomes `function(result)`, for each `{address: function}`.

    An address may be a pattern. The function is given a copy, which it may write into, and
    gradients flow through it. For an in-place call, what it returns is written into the target.
    When the block ends, or an attached `Patch` is removed, a warning names any address that never
    came up.
    """

    def __init__(self, patches: Mapping[str, _Function]) -> None:
        if not isinstance(patches, Mapping):
            raise TypeError(
                "Patch takes a dict, as in Patch({'fc:linear[0]': torch.zeros_like}), "
                f"not {patches!r}"
            )
        for address, function in patches.items():
            if not callable(function):
                raise TypeError(
                    f"the patch for {address!r} is a {type(function).__name__}, not a function of "
                    "the result: write `lambda result: value`"
                )
        self._patches = dict(patches)
        self._attachments = 0
        self._prepare()

    def _prepare(self) -> None:
        self._matchers = {address: matcher([address]) for address in self._patches}
        names = [_CALL_NAME.fullmatch(address) for address in self._patches]
        # Each name has its own count, so the calls of other names need no address.
        self._names = tuple(name[1] for name in names if name) if all(names) else None
        self._addresses = Addresses()
        self._seen: set[str] = set()
        self._used: set[str] = set()
        self._checkpoint_around = id(None)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_matchers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._matchers = {address: matcher([address]) for address in self._patches}

    @override
    def __repr__(self) -> str:
        return f"Patch({', '.join(map(repr, self._patches))})"

    @override
    def cache_key(self) -> Hashable:
        return tuple(self._patches.items())

    @override
    def for_recompute(self) -> Self:
        other = copy.copy(self)
        other._addresses = self._addresses.for_recompute()
        return other

    @override
    def __enter__(self) -> Self:
        if is_dynamo_compiling():
            break_graph()
        if not self._attachments:  # An attached mode is entered at every run of a chosen module.
            self._start()
            # A block inside a checkpoint is a part of what is recomputed.
            self._checkpoint_around = id(_uncarried())
        return super().__enter__()

    @override
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(kind, error, traceback)
        if kind is None and not self._attachments:
            self._report()

    def _on_attach(self) -> None:
        self._start()
        self._attachments += 1

    def _on_remove(self, failed: bool) -> None:
        self._attachments -= 1
        if not failed and not self._attachments:
            self._report()

    def _start(self) -> None:
        self._addresses.restart()
        self._seen, self._used = set(), set()

    def _report(self) -> None:
        if unused := [address for address in self._patches if address not in self._used]:
            lines = (f"{a!r} never came up in Patch.{nearest(a, self._seen)}" for a in unused)
            warn(f"{' '.join(lines)} Print a Trace to see every address.", UserWarning)

    @override
    def fallback(self, call: ms.Call) -> Any:
        if self._names is not None and call.name not in self._names:
            return call.proceed()
        if is_dynamo_compiling():
            break_graph()
        if (target := written(call)) is not None:
            found = self._find(call)
            return _patch_in_place(call, target, *found) if found else call.proceed()
        result = call.proceed()
        if given_by(call, result) is None or (found := self._find(call)) is None:
            return result
        with _unlisted(call):
            return _patched(result, *found)

    def _find(self, call: ms.Call) -> tuple[str, list[_Function]] | None:
        address = self._addresses.next(call)
        if len(self._seen) < _REMEMBERED:
            self._seen.add(address)
        keys = [key for key, matches in self._matchers.items() if matches(address)]
        if not keys:
            return None
        self._used.update(keys)
        self._warn_of_wrong_gradients(address)
        return address, [self._patches[key] for key in keys]

    def _warn_of_wrong_gradients(self, address: str) -> None:
        if in_function_forward():
            cls = differentiated_function()
            # Other libraries' checkpoints are Functions, in which modules turn us on again.
            if cls and not (self._attachments and is_foreign_checkpoint(cls)):
                warn(
                    f"Patch changed {address} inside {cls.__name__}, an autograd.Function whose "
                    "backward knows nothing of that, so gradients will be wrong. Patch a call "
                    "outside it, or run under torch.no_grad().",
                    UserWarning,
                )
        elif not torch.is_grad_enabled():
            return
        if self._attachments or in_backward():
            return
        if (checkpoint := _uncarried()) is not None and id(checkpoint) != self._checkpoint_around:
            warn(
                f"Patch changed {address} inside a checkpoint whose recompute will run without it, "
                "so gradients will be wrong. Call modestack.install() first, or use "
                "modestack.attach or modestack.checkpoint.",
                UserWarning,
            )


def _uncarried() -> object:
    """The innermost checkpoint whose recompute will lack the modes that are on, if there is one."""
    return uncarried_checkpoint() or uncarried_composable_checkpoint()


@contextlib.contextmanager
def _unlisted(call: ms.Call) -> Iterator[None]:
    """A patch's own calls are not the model's, and must not move the addresses of later ones."""
    with ms.suspend(Trace, Patch), uncounted(call):
        yield


def _patched(result: Any, address: str, functions: list[_Function]) -> Any:
    for function in functions:
        # Autograd may have saved the result, and a view shares its memory with an input.
        given = mapped(result, Tensor.clone)
        ours = leaves(given)
        new = function(given)
        if isinstance(result, Tensor) != isinstance(new, Tensor) or not leaves(new):
            expected = "a tensor" if isinstance(result, Tensor) else f"{len(ours)} tensors"
            raise TypeError(
                f"the patch for {address} returned a {type(new).__name__}: return {expected}"
            )
        if isinstance(result, tuple) and isinstance(new, (list, tuple)) and len(new) == len(result):
            new = shaped_like(result, new)
        # The model may go on to write into what it gets, which may be a tensor that a Trace keeps.
        result = mapped(new, partial(_copy_unless_among, ours))
    return result


def _copy_unless_among(copies: list[Tensor], tensor: Tensor) -> Tensor:
    return tensor if any(tensor is copy for copy in copies) else tensor.clone()


def _patch_in_place(call: ms.Call, target: Any, address: str, functions: list[_Function]) -> Any:
    """The caller may ignore what an in-place call returns, so the target must get the patch."""
    with no_torch_function():
        # Backward of `relu_` needs the result as it was, so that call has to run on a copy.
        is_saved = isinstance(target, Tensor) and torch.is_grad_enabled()
        is_saved = is_saved and any(t.requires_grad for t in leaves((call.args, call.kwargs)))
    stand_in = target
    if is_saved and call.name not in _RESHAPING:
        with _unlisted(call):
            stand_in = target.clone()
        args, kwargs = replaced((call.args, call.kwargs), lambda t: stand_in if t is target else t)
        result = call.func(*args, **kwargs)
    else:
        result = call.proceed()
    with _unlisted(call):
        old, new = leaves(target), leaves(_patched(stand_in, address, functions))
        if (shapes := [tuple(t.shape) for t in new]) != (wanted := [tuple(t.shape) for t in old]):
            raise ValueError(
                f"{address} works in place, so its patch must keep the shape "
                f"{', '.join(map(str, wanted))}, but it returned {', '.join(map(str, shapes))}"
            )
        for tensor, values in zip(old, new, strict=True):
            tensor.copy_(values)
    return target if result is stand_in else result
