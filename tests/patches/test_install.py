import subprocess
import sys

import torch

import modestack as ms
from helpers.sample_modes import Scale, lands_on, raw_stack

FINGERPRINT = """
import asyncio, sys, threading, types
import torch, torch.utils.checkpoint, torch.utils.data, torch.utils._device

def attributes():
    found = {}
    for name in [name for name in names if name in sys.modules]:
        for key, value in list(vars(sys.modules[name]).items()):
            if isinstance(value, types.ModuleType) or key.startswith("__"):
                continue
            found[name, key] = value
            if type(value) is types.FunctionType:
                found[name, key, "code"] = value.__code__
            elif isinstance(value, type):
                found.update({(name, key, k): v for k, v in vars(value).items()})
    return found

def changed():
    after = attributes()
    return sorted(key for key, value in before.items() if after.get(key, before) is not value)

names = [name for name in sys.modules if name.split(".")[0] in ("torch", "asyncio", "threading")]
before = attributes()
loaded = set(sys.modules)
import modestack as ms
assert not changed(), changed()
heavy = {"torch._dynamo", "torch.distributed.tensor", "pytest", "sympy"}
assert not heavy & (set(sys.modules) - loaded)
ms.install(threads=True)
ms.install(threads=True)
assert ("threading", "Thread", "start") in changed()
ms.install()
assert ("threading", "Thread", "start") not in changed() and changed()
ms.uninstall()
ms.uninstall()
assert not changed(), changed()
"""


def test_importing_changes_nothing_and_uninstall_puts_everything_back():
    run = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", FINGERPRINT],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert run.returncode == 0, run.stderr


def test_installing_and_uninstalling_inside_open_scopes(installed):
    ms.uninstall()
    torch.set_default_device("meta")
    with torch.device("cpu"), Scale(3):
        ms.install()
        torch.set_default_device("xpu")
        with torch.device("meta"), ms.device("cpu"):
            ms.uninstall()
            assert torch.ones(1) == 3
        assert lands_on() == "cpu"
    assert ms.get_default_device().type == "xpu"
    torch.set_default_device(None)
    assert raw_stack() == []
