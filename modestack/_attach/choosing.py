"""Which of a model's modules a `where` chooses."""

import difflib
import warnings
from collections.abc import Iterable, Iterator

import torch
from torch.nn import Module, MultiheadAttention

from modestack._patterns import matcher

Where = str | type[Module] | Iterable[str | type[Module]] | None


def choose(names: dict[Module, str], where: Where) -> list[Module]:
    """The modules that match, of those in `names`."""
    selectors = _selectors(where)
    found = {selector: _matches(names, selector) for selector in selectors}
    if not any(found.values()):
        hints = "".join(_nearest(names, selector) for selector in selectors)
        raise ValueError(f"where={where!r} matches no module that has a forward.{hints}")
    for selector, modules in found.items():
        # A list of classes may be meant for many models. An idle pattern is more often a typo.
        if isinstance(selector, str) and not modules:
            warnings.warn(
                f"{selector!r} in `where` matches no module.{_nearest(names, selector)}",
                stacklevel=3,
            )
        elif modules and _never_run(names).issuperset(modules):
            warnings.warn(
                f"{selector!r} in `where` matches only the out_proj of nn.MultiheadAttention, "
                "which never runs. Choose the attention itself, with a mode that descends.",
                stacklevel=3,
            )
    chosen = list(dict.fromkeys(module for modules in found.values() for module in modules))
    if where is None and not isinstance(chosen[0], torch.jit.ScriptModule):
        return [module for module in chosen if not isinstance(module, torch.jit.ScriptModule)]
    for module in chosen:
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(
                f"the module {names[module]!r} is TorchScript, whose calls reach no mode: choose "
                "other modules with `where`, or use the module from before it was scripted"
            )
    return chosen


def _selectors(where: Where) -> list[str | type[Module]]:
    if where is None:
        return ["*"]  # The root is not enough: `generate` runs an encoder by itself, for one.
    several = isinstance(where, Iterable) and not isinstance(where, str | Module)
    selectors = list(where) if several else [where]  # type: ignore[arg-type]
    for selector in selectors:
        is_class = isinstance(selector, type) and issubclass(selector, Module)
        if not is_class and not isinstance(selector, str):
            shown = f"a {type(selector).__name__}" if isinstance(selector, Module) else selector
            raise TypeError(
                f"`where` takes patterns such as 'layers.*.mlp' and classes such as nn.Linear, "
                f"not {shown}"
            )
    return selectors  # type: ignore[return-value]


def _matches(names: dict[Module, str], selector: str | type[Module]) -> list[Module]:
    if isinstance(selector, str):
        matches = matcher(selector)
        modules = [module for module, name in names.items() if matches(name)]
    else:
        modules = [module for module in names if isinstance(module, selector)]
    return [part for module in modules for part in that_run(module)]


def that_run(module: Module) -> Iterator[Module]:
    """A container such as `nn.ModuleList` never runs, so it stands for the modules in it."""
    if getattr(module.forward, "__func__", None) is not Module.forward:
        yield module
    else:
        for child in module.children():
            yield from that_run(child)


def _never_run(names: dict[Module, str]) -> set[Module]:
    """Torch's attention only reads the weights of this layer."""
    return {module.out_proj for module in names if type(module) is MultiheadAttention}


def _nearest(names: dict[Module, str], selector: str | type[Module]) -> str:
    if not isinstance(selector, str):
        classes = {type(module).__name__ for module in names}
        close = difflib.get_close_matches(selector.__name__, classes, n=5, cutoff=0)
        return f" The nearest classes to {selector.__name__} are {', '.join(close)}."

    def closeness(name: str) -> float:
        # A pattern often lacks the start of a name, or has a `*` for it.
        tail = ".".join(name.split(".")[-selector.lstrip("*.").count(".") - 1 :])
        return difflib.SequenceMatcher(None, selector.lstrip("*."), tail).ratio()

    close = sorted(names.values(), key=closeness, reverse=True)[:5]
    return f" The nearest names to {selector!r} are {', '.join(map(repr, close))}."
