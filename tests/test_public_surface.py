"""The public names and signatures, which are promised for good, and which way imports point."""

import ast
import inspect
from pathlib import Path

import pytest

import modestack as ms

ROOT = Path(__file__).parents[1]

# None marks a name that users do not call.
SURFACE = {
    ms: {
        "Call": None,
        "Call.proceed": "(self, /, **changes)",
        "Call.redirect": "(self, function)",
        "Layer": "(mode, opened_at)",
        "Mode": "()",
        "Mode.cache_key": "(self)",
        "Mode.fallback": "(self, call)",
        "Snapshot": None,
        "Snapshot.restore": "(self)",
        "Snapshot.wrap": "(self, function)",
        "StackError": None,
        "cache_by_layout": "(fn=None, /, *, maxsize=128)",
        "check": "()",
        "checkpoint": "(function, /, *args, use_reentrant=False, **kwargs)",
        "device": "(device)",
        "enable": "(mode)",
        "explain": "(func)",
        "find": "(kind)",
        "fingerprint": "(*args, **kwargs)",
        "get_default_device": "()",
        "handles": "(*functions)",
        "install": "(tasks=True, threads=False)",
        "isolated": "(function)",
        "set_default_device": "(device)",
        "snapshot": "()",
        "stack": "()",
        "suspend": "(*modes)",
        "suspend_all": "()",
        "uninstall": "()",
        "use": "(*modes, below=None)",
    },
    ms.modes: {
        "CheckFinite": "(inf=False)",
        "DefaultDtype": "(dtype)",
        "MetaInit": "()",
        "Record": "()",
        "Replace": None,
        "Replace.__init__": "(self, replacements)",
        "SkipInit": "()",
    },
    ms.distributed: {
        "CommTensor": "(tensor)",
        "auto_wait": "()",
        "halo": "(dtensor, dim, before, after)",
        "on_mesh": "(mesh, *, check=False, strict=False)",
        "shard": "(tensor, dim)",
    },
    ms.testing: {
        "Capability": None,
        "check_mode": "(make_mode)",
        "enable_sim": "()",
        "register_capabilities": "(device_type, capabilities)",
        "requires_capability": "(*names)",
    },
}


def signature(module, name):
    target = module
    for part in name.split("."):
        target = getattr(target, part)
    parameters = inspect.signature(target).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


@pytest.mark.parametrize("module", SURFACE, ids=lambda module: module.__name__)
def test_names_and_signatures_have_not_drifted(module):
    promised = SURFACE[module]
    assert set(module.__all__) == {name for name in promised if "." not in name}
    assert {
        name: wanted and signature(module, name) for name, wanted in promised.items()
    } == promised


@pytest.mark.parametrize("module", SURFACE, ids=lambda module: module.__name__)
def test_the_reference_has_every_name(module):
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in module.__all__ if f"| `{name}" not in reference] == []


def imports(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) - node.level + 1]] if node.level else []
            base += [node.module] if node.module else []
            yield from (".".join([*base, alias.name]) for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for path in (ROOT / "modestack").rglob("*.py"):
        area = path.relative_to(ROOT / "modestack").parts[0]
        for name in imports(path):
            top, *rest = name.split(".")
            if top == "torch" and area != "_torch":
                allowed = not any(part.startswith("_") for part in rest)
            elif top == "modestack" and rest and not area.endswith(".py"):
                public = area != "_torch" and not any(part.startswith("_") for part in rest)
                allowed = public or rest[0] in (area, "_torch")
            elif top == "modestack" and rest and area not in ("__init__.py", "_cli.py"):
                allowed = rest[0].startswith("_")
            else:
                allowed = True
            wrong += [] if allowed else [f"{path.name}: {name}"]
    assert wrong == []
