"""Keys in words: what one says, and how two differ."""

from collections.abc import Iterator

import torch

from modestack._fingerprint.keys import FIELDS, ITEMS, MEMBERS, TENSOR, TENSOR_FIELDS, TEXT, Key
from modestack._fingerprint.parts import Parts

_SHORT = 200  # characters
_USUAL = {"offset": 0, "layout": torch.strided, "conj": False, "neg": False, "requires_grad": False}


def _plain(value: object) -> str:
    return str(tuple(value) if isinstance(value, torch.Size) else value)


def show(key: Key, shown: dict[Key, str] | None = None) -> str:
    """`shown` has what to write for parts that come again. Long ones are written out once."""
    shown = {} if shown is None else shown
    if not isinstance(key[2], Parts):
        return _text(key, shown)
    text = shown.get(key)
    if text is None:
        text = _text(key, shown)
        shown[key] = text if len(text) <= _SHORT else f"{key[1].__name__}(as before)"
    return text


def _text(key: Key, shown: dict[Key, str]) -> str:
    form, kind, content = key
    if form == TEXT:
        return str(content)
    if form == TENSOR:
        parts = [
            f"{name}={_plain(value)}"
            for name, value in zip(TENSOR_FIELDS, content, strict=True)
            if value is not None and value != _USUAL.get(name)
        ]
    elif form == ITEMS:
        return f"[{', '.join([show(item, shown) for item in content])}]"
    elif form == MEMBERS:
        parts = sorted([show(item, shown) for item in content])
    elif form == FIELDS:
        parts = [
            f"{label.lstrip(':. ')}={show(item, shown)}".lstrip("=") for label, item in content
        ]
    else:
        return repr(content)
    return f"{kind.__name__}({', '.join(parts)})"


def differences(old: Key, new: Key, path: str, met: set[tuple[Key, Key]]) -> Iterator[str]:
    """A phrase for each difference, the most telling first. Parts in `met` were told of already."""
    if old == new or (old, new) in met:
        return
    if isinstance(old[2], Parts):
        met.add((old, new))
    (form, kind, before), after = old, new[2]
    lead = f"{path} " if ":" in path else f"{path}: "
    if kind is not new[1]:
        yield f"{lead}type {kind.__name__} → {new[1].__name__}"
    elif form == new[0] == TENSOR:
        for name, a, b in zip(TENSOR_FIELDS, before, after, strict=True):
            if a != b:
                yield f"{lead}{name} {_plain(a)} → {_plain(b)}"
    elif form == new[0] == ITEMS and len(before) == len(after):
        for index, (a, b) in enumerate(zip(before, after, strict=True)):
            yield from differences(a, b, f"{path}[{index}]", met)
    elif form == new[0] == ITEMS:
        yield f"{lead}length {len(before)} → {len(after)}"
    elif form == new[0] == FIELDS and list(dict(before)) == list(dict(after)):
        for (label, a), (_, b) in zip(before, after, strict=True):
            step = label.replace(":", "") if ":" in path else label
            yield from differences(a, b, path + step, met)
    else:
        yield f"{lead}{show(old)} → {show(new)}"
