"""sim's generators: cpu generators that say they are on sim, and that its kernels accept."""

import weakref
from typing import Any, Self

import torch
from typing_extensions import override

from modestack._torch import private_names

with private_names():
    from torch._library.opaque_object import _OPAQUE_TYPES

_TorchGenerator = torch.Generator
# A kernel gets a new Python object for the same C++ generator, so ours are known by its address.
_live: "weakref.WeakValueDictionary[int, SimGenerator]" = weakref.WeakValueDictionary()


class SimGenerator(torch.Generator):
    # DTensor takes an accelerator's random state to be a (seed, offset) pair, as CUDA's is, and
    # moves the offset for each shard. Once it does, we reseed from such a pair for every call.
    counter: tuple[int, int] | None = None
    index: int | None

    def __new__(cls, index: int | None) -> Self:
        self = super().__new__(cls)
        self.index = index
        _live[_address(self)] = self
        return self

    def __init__(self, index: int | None) -> None:
        pass

    @property
    @override
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("sim" if self.index is None else f"sim:{self.index}")

    @override
    def clone_state(self) -> torch.Generator:
        return SimGenerator(self.index).set_state(self.get_state())

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return SimGenerator, (self.index,), super().__reduce__()[2]

    def count_from(self, seed: int, offset: int) -> None:
        self.counter = (seed, offset)
        self.manual_seed(hash(self.counter))

    def advance(self) -> None:
        if self.counter:
            self.count_from(self.counter[0], self.counter[1] + 4)  # CUDA's step


def _address(generator: Any) -> int:
    return int(generator._cdata)


def is_sims(generator: torch.Generator) -> bool:
    return _address(generator) in _live


class _GeneratorMeta(type(_TorchGenerator)):  # type: ignore[misc]
    """Makes `Generator` answer for torch's class. Subclasses of it are ordinary classes."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Generator:
            return super().__call__(*args, **kwargs)
        device = args[0] if len(args) == 1 and not kwargs else kwargs.get("device")
        if device is not None and torch.device(device).type == "sim":
            return SimGenerator(torch.device(device).index)
        return _TorchGenerator(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(_TorchGenerator if cls is Generator else cls, instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(_TorchGenerator if cls is Generator else cls, subclass)


class Generator(torch.Generator, metaclass=_GeneratorMeta):
    __doc__ = _TorchGenerator.__doc__
    __module__ = "torch"


def take_over_generator_class() -> None:
    """torch's class asks C++ for a new generator, and a Python backend has no way to answer."""
    vars(torch)["Generator"] = Generator
    # Dynamo breaks the graph at torch's exact class, but takes a subclass for an opaque object,
    # whose methods it refuses. An empty entry ends the lookup before it reaches the base class.
    if _TorchGenerator in _OPAQUE_TYPES:
        _OPAQUE_TYPES[SimGenerator] = None  # type: ignore[assignment]
