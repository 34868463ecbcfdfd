"""`install(native=)`, `MODESTACK_NATIVE`, the self-check, `uninstall` and the command."""

import ctypes
import functools
import gc
import os
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path
from types import BuiltinFunctionType

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import modestack as ms
from helpers.native import hops, idle_stack, outcome
from helpers.sample_modes import Idle, Scale, raw_stack
from modestack._torch import entry_points, gates
from modestack.testing import _doctor

ROOT = Path(__file__).parents[2]


def is_on():
    x = torch.ones(1)
    with Idle():
        return hops(lambda: x + x) == 0


def test_the_option_and_the_variable(monkeypatch, capsys):
    for native, expected in [(None, True), (False, False), (True, True)]:
        ms.install(native=native)
        assert is_on() == expected
    _doctor.main()
    assert "native module  on" in capsys.readouterr().out

    monkeypatch.setenv("MODESTACK_NATIVE", "0")
    ms.install()
    assert not is_on()
    with pytest.raises(RuntimeError, match="MODESTACK_NATIVE is 0"):
        ms.install(native=True)
    _doctor.main()
    assert "off: MODESTACK_NATIVE is 0" in capsys.readouterr().out


def test_a_bad_setting_changes_nothing(monkeypatch):
    ms.uninstall()
    code = torch.set_default_device.__code__
    with pytest.raises(TypeError, match="native must be"):
        ms.install(native="no")
    monkeypatch.setenv("MODESTACK_NATIVE", "no")
    with pytest.raises(ValueError, match="set it to 0 or 1"):
        ms.install()
    assert torch.set_default_device.__code__ is code and not is_on()


SURPRISES = {
    "with the GIL": (sysconfig, "get_config_var", {"Py_GIL_DISABLED": 1}.get),
    "not built": (gates, "EXTENSION", "modestack._torch._absent"),
    "does not export": (gates, "_SYMBOLS", ["_ZN2at6absentEv"]),
    "unknown way": (gates, "call_under", lambda stack, find, *args: find(*args)),
    "wrong result": (gates, "depth", lambda: 1),
    "raised AttributeError": (gates, "_add_gates", lambda: torch.absent),
}


@pytest.mark.parametrize("reason", SURPRISES)
def test_it_stays_off_if_anything_is_unexpected(reason, monkeypatch):
    """The machine has no such interpreter or torch, so the check is shown a changed one."""
    ms.install(native=True)
    ms.uninstall()
    monkeypatch.setattr(gates, "_add_gates", lambda: None)  # `install` has added them.
    monkeypatch.setattr(gates, "_prepare", functools.cache(gates._prepare.__wrapped__))
    monkeypatch.setattr(*SURPRISES[reason])
    with pytest.raises(RuntimeError, match=reason):
        ms.install(native=True)
    ms.install()
    assert not is_on()


def test_a_second_copy_of_modestack_stays_off_while_the_first_is_on(monkeypatch):
    ms.install(native=True)
    monkeypatch.setattr(gates, "_prepare", functools.cache(gates._prepare.__wrapped__))
    assert "other code has replaced" in gates.why_off() and is_on()


def memory_of_slots():
    """The bytes of each object that a gate writes to, less its reference count."""
    targets = [found.target for found in (*entry_points.functions(), *entry_points.properties())]
    word = ctypes.sizeof(ctypes.c_void_p)

    def words(thing, count):
        return ctypes.string_at(id(thing) + word, (count - 1) * word)

    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    slot_of = get_slot(("PyType_GetSlot", ctypes.pythonapi))
    assign_item, get_item, call = 3, 5, 50  # These numbers are part of Python's stable ABI.
    classes = (Tensor, torch.nn.Parameter, BuiltinFunctionType)
    return [
        [words(target, type(target).__basicsize__ // word) for target in targets],
        [slot_of(cls, slot) for cls in classes for slot in (assign_item, get_item, call)],
        [module.handle_torch_function for module in entry_points.PYTHON_MODULES],
    ]


def test_uninstall_restores_every_slot():
    ms.uninstall()
    before = memory_of_slots()
    ms.install(native=True)
    ms.install(native=True)
    during = memory_of_slots()
    assert all(a != b for a, b in zip(before[0], during[0], strict=True))
    assert before[1] != during[1] and before[2] != during[2]
    ms.uninstall()
    assert memory_of_slots() == before


def test_uninstalling_inside_a_gated_call_and_calling_a_method_that_was_bound_before():
    x = torch.ones(2, requires_grad=True)
    with idle_stack(True):
        before, view = raw_stack(), x.view
        x.exp()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: ms.uninstall() or t, lambda t: t):
            x.exp()
        assert raw_stack() == before and view(1, 2).shape == (1, 2)


def test_turning_it_on_and_off_while_other_threads_make_calls():
    def work():
        x = torch.ones(64, 64, device="cpu")
        with ms.device("meta"), Scale(3):
            stack = raw_stack()
            while not done.is_set():
                right = (
                    (x @ x)[0, 0].item() == 64
                    and F.relu(x).shape == (64, 64)
                    and torch.empty(1).is_meta
                    and torch.ones(1, device="cpu").item() == 3
                    and raw_stack() == stack
                )
                results.append(right)

    done, results, errors = threading.Event(), [], []
    threads = [threading.Thread(target=lambda: errors.append(outcome(work))) for _ in range(3)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for _ in range(200):
            ms.install(native=True)
            ms.uninstall()
    finally:
        done.set()
        for thread in threads:
            thread.join()
        sys.setswitchinterval(interval)
    assert errors == [None] * 3 and results and all(results)


def test_a_million_calls_leak_nothing():
    x, size, index = torch.ones(2), 10**3, slice(1)

    def fail():
        outcome(x.view, size), outcome(torch.empty, -size), outcome(F.dropout, x, 3.0)
        outcome(lambda: x[size]), outcome(lambda: None - x)
        torch.ones(1, requires_grad=True).backward()

    def calls(rounds):
        for turn in range(rounds):  # Each makes 20 gated calls.
            x.shape, x.dim(), x.size(0), x.dtype, x.device, x.numel(), x.stride(), x.is_cpu
            x.grad, x.requires_grad = None, False
            x[index] = x[index]
            x + x, torch.numel(x), torch.empty(size), torch.empty(1, dtype=None), len(x)
            F.dropout(x, training=False), x.size(*[0]), torch.is_complex(input=x)
            if turn % 100 == 0:
                fail()
                with Idle():
                    x.dim(), x.dim()

    def counts():
        gc.collect()
        # Torch makes a new string for each name that it looks up, and Python's cache keeps some.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        device, group = raw_stack()
        things = [x, size, index, device, device.device, group, F.dropout, torch.empty]
        return [*map(sys.getrefcount, things)], len(gc.get_objects()), sys.getallocatedblocks()

    with idle_stack(True):
        calls(1000)
        before = counts()
        calls(50_000)
        after = counts()
    assert after[0] == before[0]
    # The rarest of the calls are made 500 times.
    assert after[1] - before[1] < 100 and after[2] - before[2] < 250


SCRIPT = """
import sys, torch

def hops():
    names = []
    sys.settrace(lambda frame, event, arg: names.append(frame.f_code.co_name))
    x = torch.ones(2)
    y = torch.nn.functional.relu(x + x)[0].shape
    sys.settrace(None)
    print(x.device.type, names.count("__torch_function__"))

with torch.device("meta"):
    print(torch.ones(2).device.type)
with torch.device("cpu"):
    hops()
torch.set_default_device("cpu")
hops()
"""


def test_modestack_run_gives_it_to_a_script_that_uses_torchs_spellings(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "modestack", "run", "script.py"]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
    )
    assert done.stdout.splitlines() == ["meta", "cpu 0", "cpu 0"], done.stderr
