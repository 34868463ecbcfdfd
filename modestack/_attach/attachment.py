"""`attach`, and the handle that it returns."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from torch.nn import Module, TransformerEncoder, TransformerEncoderLayer
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from modestack._attach import forward
from modestack._attach.choosing import Where, choose
from modestack._attach.forward import Place
from modestack._callsite import Site, caller
from modestack._carry import attached
from modestack._dispatch.mode_group import ModeGroup
from modestack._patches import checkpoints
from modestack._scopes.suspend import is_on_or_suspended
from modestack._scopes.use import require_mode
from modestack._torch.dynamo import break_graph, is_dynamo_compiling, skip_frame
from modestack._torch.dynamo_overridable import update_overridable

# Each device has a thread for backward, so several recomputes may be running.
_lock = threading.RLock()


class Attachment:
    """What `attach` returns. As a context manager, it removes the mode when the block ends."""

    def __init__(self, site: Site, removed: bool = False) -> None:
        self._site = site
        self._removed = removed
        self._recomputes = 0
        self._spare_groups: list[ModeGroup] = []
        self._places: weakref.WeakKeyDictionary[Module, Place] = weakref.WeakKeyDictionary()

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of one layer must not bring the others along, so each copied module adds itself
        # to `_places`. The mode comes last, because it may refer to the model.
        return Attachment, (self._site, self._removed), (self._mode,)

    def __setstate__(self, state: tuple[TorchFunctionMode]) -> None:
        self._start(*state)

    @override
    def __repr__(self) -> str:
        return f"modestack.attach({type(self._mode).__name__})"

    def remove(self) -> None:
        """Leaves the modules as they were before `attach`. A second call does nothing.

        A checkpoint whose forward ran with the mode is still recomputed with it.
        """
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        with _lock:
            was_removed, self._removed = self._removed, True
            self._update()
        if not was_removed and hasattr(self._mode, "_on_remove"):
            self._mode._on_remove(kind is not None)

    def _start(self, mode: TorchFunctionMode) -> None:
        self._mode = mode
        update_overridable()
        if not self._removed:
            self._register()

    def _register(self) -> None:
        attached.registered[id(self)] = self
        checkpoints.update()

    def _update(self) -> None:
        """Puts this into its modules or takes it out, as is now needed."""
        if self._removed and not self._recomputes:
            for module in list(self._places):
                forward.remove(module, self)
            attached.registered.pop(id(self), None)
            checkpoints.update()
        elif id(self) not in attached.registered:
            for module, place in list(self._places.items()):
                forward.add(module, self, place)
            self._register()

    def _mode_to_turn_on(self) -> TorchFunctionMode | None:
        """What a chosen module would turn on if it ran now."""
        mode = attached.mode_of(self)
        return None if mode is None or is_on_or_suspended(mode) else mode

    @contextmanager
    def _kept_in_modules(self) -> Iterator[None]:
        """Goes around a recompute, which may come after `remove()`."""
        with _lock:
            self._recomputes += 1
            self._update()
        try:
            yield
        finally:
            with _lock:
                self._recomputes -= 1
                self._update()


@skip_frame
def attach(model: Module, mode: TorchFunctionMode, where: Where = None) -> Attachment:
    """Has `mode` on while the `forward` of a chosen module runs, on any thread, until `remove()`.

    `where` is a pattern for the names of `model.named_modules()`, in which `*` is any run of
    characters, or a class of modules, or several of those. By default it is every module. If it
    matches none, a `ValueError` shows the nearest names.

    Where chosen modules nest, the mode is on once, and `suspend` keeps it off. It is on in a
    checkpoint's recompute as it was in the forward. A deep copy or a pickle of the model has a
    copy of the mode attached.
    """
    if is_dynamo_compiling():
        break_graph()
    if not isinstance(model, Module):
        raise TypeError(f"attach takes an nn.Module and then a mode, not a {type(model).__name__}")
    mode = require_mode(mode)
    names = {module: name for name, module in model.named_modules()}
    chosen = set(choose(names, where))
    attachment = Attachment(caller())
    for module, name in names.items():
        has_fast_path = isinstance(module, TransformerEncoder | TransformerEncoderLayer)
        if module in chosen or (has_fast_path and not chosen.isdisjoint(module.modules())):
            inside = module.named_modules(prefix=name)
            elsewhere = {here: names[part] for here, part in inside if here != names[part]}
            attachment._places[module] = Place(name, elsewhere, module in chosen)
    # `Patch` reports unused addresses at the end of the attachment, not of each module's run.
    if hasattr(mode, "_on_attach"):
        mode._on_attach()
    attachment._start(mode)
    for module, place in attachment._places.items():
        forward.add(module, attachment, place)
    return attachment
