"""Whatever modestack leaves in torch outside `install()` is in the manual's table."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# After each step it prints the places where something of ours has appeared: a global of one of
# torch's modules, an attribute of one of its classes, an item in either, or an import hook.
SCRIPT = """
import json, sys, types, torch

def is_ours(value):
    if type(value) is types.FunctionType:  # `functools.wraps` disguises its module
        return value.__globals__.get("__name__", "").startswith("modestack")
    cls = value if issubclass(type(value), type) else type(value)
    return str(cls.__module__).startswith("modestack")

def holds_ours(value):
    if issubclass(type(value), dict):
        return any(map(is_ours, (*value, *dict.values(value))))
    return any(map(is_ours, value)) if type(value) in (list, set) else is_ours(value)

def places():
    if holds_ours(sys.meta_path):
        yield "sys.meta_path"
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch" and type(module) is types.ModuleType:
            for key, value in list(vars(module).items()):
                if holds_ours(value):
                    yield key
                elif issubclass(type(value), type):
                    yield from (k for k, v in list(vars(value).items()) if holds_ours(v))

found, seen = {}, set()
for step in sys.argv[1:]:
    exec(step)
    now = set(places())
    found[step], seen = sorted(now - seen), seen | now
print(json.dumps(found))
"""
DEFINE = """
class Mine(ms.Mode):
    @ms.handles(torch.randn_like)
    def handle(self, call): return call.proceed()
"""
MESH = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
with ms.distributed.on_mesh(dist.init_device_mesh("cpu", (1,))):
    ms.distributed.shard(torch.ones(2, requires_grad=True), 0).sum().backward()
with ms.distributed.auto_wait():
    dist.all_reduce(ms.distributed.CommTensor(torch.ones(1)), async_op=True)
dist.destroy_process_group()
"""
HARMLESS = ["ms.modes", DEFINE, "ms.fingerprint(torch.ones(1))"]
STEPS = [
    "import modestack as ms",
    *HARMLESS,
    "with Mine(), ms.device('cpu'): torch.ones(1)",
    "with Mine(): torch.compile(lambda x: x + 1, backend='eager')(torch.ones(1))",
    "with ms.modes.MetaInit(), ms.modes.Record(): torch.nn.Linear(1, 1)",
    "ms.install(); ms.uninstall()",
    MESH,
]


@pytest.fixture(scope="module")
def effects():
    command = [sys.executable, "-c", SCRIPT, *STEPS]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_reading_the_ready_made_modes_or_defining_a_mode_leaves_nothing(effects):
    assert [effects[step] for step in HARMLESS] == [[], [], []]


def test_the_table_names_every_place_that_is_changed(effects):
    page = (ROOT / "docs/differences.md").read_text()
    table = page.partition("## Lasting effects")[2].partition("\n## ")[0]
    changed = {place for places in effects.values() for place in places}
    assert {"sys.meta_path", "_global_parameter_registration_hooks"} <= changed
    assert {place for place in changed if not re.search(rf"[`.]{place}`", table)} == set()
