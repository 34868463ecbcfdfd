"""Picking out layers by instance or by class."""

from torch.overrides import TorchFunctionMode

Selector = TorchFunctionMode | type[TorchFunctionMode]


def require_selectors(selectors: tuple[Selector, ...]) -> tuple[Selector, ...]:
    for selector in selectors:
        kind = selector if isinstance(selector, type) else type(selector)
        if not issubclass(kind, TorchFunctionMode):
            raise TypeError(
                f"{selector!r} is not a mode: pass an instance or a subclass of modestack.Mode or "
                "of torch.overrides.TorchFunctionMode"
            )
    return selectors


def matches(mode: object, selectors: tuple[Selector, ...]) -> bool:
    for selector in selectors:
        if isinstance(mode, selector) if isinstance(selector, type) else mode is selector:
            return True
    return False
