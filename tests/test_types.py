"""A user's typed code passes `mypy --strict`, and can name what our functions return."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import modestack as ms

ROOT = Path(__file__).parents[1]

PROGRAM = """
from typing import assert_type

import torch
from torch import Tensor, nn

import modestack as ms

class Mine(ms.Mode):
    @ms.handles(torch.relu)
    def relu(self, call: ms.Call) -> Tensor:
        return call.proceed() if "input" in call else call.redirect(torch.tanh)

    @ms.handles(torch.split)
    def split(self, call: ms.Call) -> tuple[Tensor, ...]:
        first, *rest = call.proceed(dim=call.get("dim", 0))
        return (first, *rest) if call.name else call.proceed()

    def for_recompute(self) -> "Mine":
        return self

    def fallback(self, call: ms.Call) -> object:
        assert_type((call.module, call.module_name), tuple[nn.Module | None, str | None])
        return call.proceed()

assert_type(ms.enable(Mine()), ms.Handle)
assert_type(ms.attach(nn.ReLU(), Mine(), ["*", nn.ReLU]), ms.Attachment)
with ms.use(Mine()) as mine, ms.use(Mine(), Mine()):
    assert_type(mine, Mine)
assert_type(ms.fingerprint(1), ms.Fingerprint)
assert_type(ms.cache_by_layout(len), ms.Cached[int])
assert_type(ms.cache_by_layout(len).cache_info(), ms.CacheInfo)
"""


@pytest.mark.slow
def test_a_typed_mode_passes_strict_checking():
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--config-file="]
    done = subprocess.run(
        [*command, "--strict", "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("module", [ms, ms.modes, ms.distributed, ms.testing])
def test_the_types_that_public_functions_return_are_public(module):
    values = [getattr(module, name) for name in module.__all__]
    functions = [f for v in values for f in (v, *vars(v).values()) if inspect.isfunction(f)]
    returned = [f.__annotations__.get("return") for f in functions if f.__name__[0] != "_"]
    assert re.findall(r"modestack[\w.]*\._[\w.]+", repr(returned)) == []
