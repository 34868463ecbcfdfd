"""Classes of modes that are copied, reloaded, or have the wrong base."""

import copy
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

import modestack as ms
from helpers.sample_modes import raw_stack

aten = torch.ops.aten
X = torch.tensor([0.5, 1.5])


def run_python(source, folder):
    env = {**os.environ, "PYTHONPATH": str(Path(ms.__file__).parents[1]), "IPYTHONDIR": str(folder)}
    command = [sys.executable, "-B", "-c", textwrap.dedent(source)]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_cloudpickle_sends_a_mode_of_main_to_another_process(tmp_path):
    pytest.importorskip("cloudpickle")
    source = """
        import cloudpickle, torch, torch.nn.functional as F, modestack as ms

        class Base(ms.Mode):
            @ms.handles(torch.sin, torch.ops.aten.cos.default, F.max_pool1d)
            @ms.handles(torch.Tensor.T, torch.Tensor.__pow__, torch.unique)
            def label(self, call):
                return self.text

        class Mine(Base):
            text = "taken"

            def label(self, call):
                return super().label(call) + "!"

        with Mine() as mode:
            torch.ones(1).sin()
        open("mode.pickle", "wb").write(cloudpickle.dumps(mode))
    """
    run_python(source, tmp_path)
    with pickle.loads((tmp_path / "mode.pickle").read_bytes()):
        results = [X.sin(), X.cos(), F.max_pool1d(X[None], 1), X[None].T, X**2, X.unique()]
        untouched = X.tan()
    assert results == ["taken!"] * 6
    assert torch.equal(untouched, X.tan())


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_replace_is_copied_with_functions_that_pickle_refuses(clone):
    replacements = {
        aten.cos: aten.sin,
        aten.tan.default: aten.exp.default,
        F.avg_pool1d: F.max_pool1d,
        Tensor.T: torch.neg,
    }
    with clone(ms.modes.Replace(replacements)):
        results = [X.cos(), X.tan(), F.avg_pool1d(X[None], 2), X[None].T]
    torch.testing.assert_close(results, [X.sin(), X.exp(), X[None, 1:], -X[None]])


class Mixin:
    @ms.handles(torch.sin)
    def sin(self, call):
        return call["input"] * 2


class Plain(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class PlainWithHandler(Plain):
    @torch.no_grad()
    @ms.handles(torch.sin)
    def sin(self, call): ...


class PlainWithMixin(Mixin, Plain):
    pass


@pytest.mark.parametrize("turn_on", [lambda mode: mode, ms.use])
@pytest.mark.parametrize("cls", [PlainWithHandler, PlainWithMixin])
def test_handlers_in_a_plain_torch_mode_are_refused(cls, turn_on):
    with pytest.raises(TypeError, match=rf"{cls.__name__} has .*@handles.*modestack\.Mode"):
        with turn_on(cls()):
            pass
    assert raw_stack() == []


def test_a_mixin_gives_its_handlers_to_a_mode():
    class Mixed(Mixin, ms.Mode):
        pass

    def function(x):
        with Mixed():
            return x.sin()

    assert torch.equal(function(X), X * 2)
    assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(X), X * 2)


def test_autoreload_moves_adds_and_removes_handlers(tmp_path):
    pytest.importorskip("IPython")
    source = """
        import os, sys
        from IPython.core.interactiveshell import InteractiveShell

        def write(body, clock=[2e9]):
            with open("mine.py", "w") as file:
                file.write("import torch, modestack as ms\\nclass Mine(ms.Mode):\\n" + body)
            clock[0] += 10
            os.utime("mine.py", (clock[0], clock[0]))

        def handler(name, func):
            mark = f"  @ms.handles(torch.{func})\\n" if func else ""
            return f"{mark}  def {name}(self, call): return '{func}'\\n"

        sys.path.insert(0, ".")
        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext autoreload")
        write(handler("a", "sin"))
        shell.run_cell("import torch, mine; old = mine.Mine(); x = torch.ones(1)")
        for way in ("2", "2 --full"):
            shell.run_cell(f"%autoreload {way}")
            for body in (
                handler("a", "sin"),
                handler("a", "cos"),
                handler("a", "cos") + handler("b", "tan"),
                handler("a", None) + handler("b", "tan"),
            ):
                write(body)
                for mode in ("old", "mine.Mine()"):
                    shell.run_cell(
                        f"with {mode}: found = x.sin(), x.cos(), x.tan()\\n"
                        "print('+'.join(r for r in found if isinstance(r, str)))"
                    )
    """
    expected = [taken for taken in ("sin", "cos", "cos+tan", "tan") for _ in range(2)]
    assert run_python(source, tmp_path).split() == expected * 2
