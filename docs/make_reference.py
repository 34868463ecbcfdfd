"""Prints reference.md from the docstrings. It is committed, so that it can be read unbuilt."""

import enum
import inspect

import modestack as ms

OPENING = """\
<!-- `make docs` writes this page from the docstrings. Edit those. -->
# Reference

Every public name, as `help()` shows it. Anything else may change without notice.
`modestack.__version__` is the release. The commands are
[`modestack run`](default-device.md#modestack-run) and [`modestack doctor`](testing.md).
[Testing](testing.md) has the pytest plugin's markers, fixtures and options."""

# Users do not call these classes, so their arguments are not public.
RESULTS = {ms.Attachment, ms.Cached, ms.CacheInfo, ms.Call, ms.Fingerprint, ms.Handle, ms.Snapshot}
RESULTS |= {ms.StackError, ms.modes.Difference, ms.distributed.GatherWarning, ms.testing.Capability}


def signature(target):
    """Annotations are left out: they name private types, and differ between Pythons."""
    parameters = inspect.signature(target).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(plain))


def own_members(cls):
    """A mode's handlers and overrides are how it works, not what its user calls."""
    for name, member in vars(cls).items():
        is_inner = hasattr(member, "_modestack_handles") or hasattr(cls.__mro__[1], name)
        if not name.startswith("_") and not is_inner:
            if isinstance(member, property):
                yield f"`{name}`", inspect.getdoc(member)
            elif inspect.isfunction(member):
                yield f"`{name}{signature(member)}`", inspect.getdoc(member)


def describe(name, target):
    yield f"### `{name}{'' if target in RESULTS else signature(target)}`"
    yield f"{inspect.getdoc(target)}"
    if isinstance(target, enum.EnumType):
        yield "\n".join(f'- `{member.name}`: `"{member}"`' for member in target)
    elif inspect.isclass(target):
        for title, text in own_members(target):
            yield f"#### {title}\n\n{text}"


if __name__ == "__main__":
    parts = [OPENING]
    for module in (ms, ms.modes, ms.distributed, ms.testing):
        parts += [f"## `{module.__name__}`", inspect.getdoc(module).partition("\n")[0]]
        for name in sorted(module.__all__, key=str.lower):
            parts.extend(describe(name, getattr(module, name)))
    print("\n\n".join(parts))
