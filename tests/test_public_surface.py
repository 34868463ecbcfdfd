"""The public names and signatures, which are promised for good."""

import ast
import inspect
import runpy
from pathlib import Path

import pytest

import modestack as ms

ROOT = Path(__file__).parents[1]

# None marks a name that users do not call.
SURFACE = {
    ms: {
        "Attachment": None,
        "Attachment.remove": "(self)",
        "CacheInfo": None,
        "Cached": None,
        "Call": None,
        "Call.get": "(self, name, default=None)",
        "Call.proceed": "(self, /, **changes)",
        "Call.redirect": "(self, function)",
        "Fingerprint": None,
        "Handle": None,
        "Handle.remove": "(self)",
        "Layer": "(mode, opened_at)",
        "Mode": "()",
        "Mode.cache_key": "(self)",
        "Mode.fallback": "(self, call)",
        "Mode.for_recompute": "(self)",
        "Snapshot": None,
        "Snapshot.restore": "(self)",
        "Snapshot.wrap": "(self, function)",
        "StackError": None,
        "attach": "(model, mode, where=None)",
        "cache_by_layout": "(fn=None, /, *, maxsize=128)",
        "check": "()",
        "checkpoint": "(function, /, *args, use_reentrant=False, **kwargs)",
        "device": "(device)",
        "disable": "(*modes)",
        "enable": "(mode)",
        "explain": "(func)",
        "find": "(kind)",
        "fingerprint": "(*args, **kwargs)",
        "get_default_device": "()",
        "handles": "(*functions)",
        "install": "(tasks=True, threads=False, native=None)",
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
        "CheckFinite": "(inf=False, ignore=())",
        "DefaultDtype": "(dtype)",
        "Difference": None,
        "MetaInit": "()",
        "Patch": "(patches)",
        "Record": "()",
        "Replace": "(replacements)",
        "SkipInit": "()",
        "Trace": "(keep=())",
        "Trace.first_difference": "(self, other, rtol=None, atol=None)",
        "Trace.history": "(self, address)",
        "materialize": "(model, state_dict=None, *, device=None)",
    },
    ms.distributed: {
        "CommTensor": "(tensor)",
        "GatherWarning": None,
        "auto_wait": "()",
        "halo": "(dtensor, dim, before, after, mode='constant')",
        "on_mesh": "(mesh, *, check=False, strict=False)",
        "report": "()",
        "shard": "(tensor, dim, *, src=None)",
        "from_local": "(slab, dim)",
        "local_slices": "(shape, dim)",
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


def test_the_reference_is_what_the_docstrings_say(capsys):
    runpy.run_path(str(ROOT / "docs/make_reference.py"), run_name="__main__")
    page = capsys.readouterr().out
    assert "\nNone\n" not in page, "a public name has no docstring"
    assert page == (ROOT / "docs/reference.md").read_text(), "run `make docs`"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_only_one_folder_imports_torchs_private_names():
    """import-linter sees other packages only as wholes, so it cannot hold this rule."""
    paths = [path for path in (ROOT / "modestack").rglob("*.py") if "_torch" not in path.parts]
    names = [(path.name, name) for path in paths for name in imports(path)]
    assert [
        (file, name) for file, name in names if name.startswith("torch.") and "._" in name
    ] == []


@pytest.mark.parametrize("module", SURFACE, ids=lambda module: module.__name__)
def test_public_names_say_that_they_live_in_the_public_module(module):
    assert {getattr(module, name).__module__ for name in module.__all__} == {module.__name__}
