"""The stubs of torch's private names, against the installed torch."""

import ast
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from modestack._torch import require_in_source

STUBS = Path(__file__).parents[1] / "stubs/torch-stubs"
# What to pass to a class, to see the attributes that its instances have.
ARGUMENTS = {"DeviceContext": ("cpu",)}


def compare(body, real):
    for node in body:
        if isinstance(node, ast.AnnAssign):
            assert hasattr(real, node.target.id)
        elif isinstance(node, ast.FunctionDef):
            declared = [a.arg for a in (*node.args.posonlyargs, *node.args.args) if a.arg != "self"]
            assert list(inspect.signature(getattr(real, node.name)).parameters) == declared
        elif isinstance(node, ast.ClassDef):
            compare(node.body, getattr(real, node.name)(*ARGUMENTS[node.name]))


@pytest.mark.parametrize("path", sorted(STUBS.rglob("*.pyi")), ids=lambda path: path.stem)
def test_a_stub_matches_its_module(path):
    name = ".".join(["torch", *path.relative_to(STUBS).with_suffix("").parts])
    compare(ast.parse(path.read_text()).body, importlib.import_module(name))


def test_a_missing_private_name_is_named_with_the_releases_tested():
    code = "import torch; del torch._C._len_torch_function_stack; import modestack"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    message = run.stderr.splitlines()[-1]
    assert "_len_torch_function_stack" in message
    assert "2.11, 2.13" in message


def test_a_name_that_is_sought_in_frames_is_checked_too():
    require_in_source("overrides.py", "class TorchFunctionMode")
    for file in ("overrides.py", "moved.py"):
        with pytest.raises(ImportError, match=rf"{file} has no 'def renamed'.*2.11, 2.13"):
            require_in_source(file, "def renamed")
