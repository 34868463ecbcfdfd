"""`modestack run`, against `python` itself."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-m", "modestack", "run"]

SCRIPT = """
import atexit, pickle, sys
import beside

class Thing: ...

print(__name__, __file__, sys.argv, sys.path[0], __spec__ and __spec__.name)
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Thing())))))
if "fail" in sys.argv:
    beside.fail()
sys.exit(7)
"""
BESIDE = """
import torch, modestack as ms

def fail():
    raise KeyError("on purpose")

class Triple(ms.Mode):
    @ms.handles(torch.ones)
    def ones(self, call):
        return call.proceed(size=(3 * call["size"][0],))
"""
PROBE = """
import threading, torch
show = lambda: print(torch.ones(1).device, len(torch.ones(1)), flush=True)
show()
threading.Thread(target=show).start()
"""


@pytest.fixture
def shell(tmp_path):
    for name, text in {"script": SCRIPT, "beside": BESIDE, "probe": PROBE}.items():
        (tmp_path / f"{name}.py").write_text(text)

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.mark.parametrize(
    "program", [["script.py", "fail"], ["-m", "script", "--device", "--", "-m", "-h"]]
)
def test_a_program_cannot_tell_it_from_python(shell, program):
    assert shell(*RUN, "--device", "cpu", *program) == shell(sys.executable, *program)


def test_the_options_take_effect(shell):
    modes = ["--mode", "beside:Triple"] * 2
    assert shell(*RUN, "--device=meta", "--threads", *modes, "probe.py")[1] == "meta 9\nmeta 1\n"


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["missing.py"], "cannot find the script 'missing.py'"),
        (["-m", "no.such"], "cannot find the module 'no.such'"),
        (["--device", "gpu", "probe.py"], "--device gpu"),
        (["--mode", "beside:Nothing", "probe.py"], "--mode beside:Nothing"),
        (["--mode", "modestack.modes.Replace", "probe.py"], "missing 1 required"),
        (["--mode", "builtins:dict", "probe.py"], "is not a mode"),
    ],
)
def test_bad_input_is_a_usage_error(shell, arguments, says):
    code, output, errors = shell(*RUN, *arguments)
    assert (code, output) == (2, "")
    assert says in errors
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    ("name", "source", "error"),
    [
        ("mine:Mine", "class Mine:\n  def __init__(self): self.typo", "AttributeError"),
        ("mine.Mine", "pass\nimport mine_lacks_this", "ModuleNotFoundError"),
    ],
)
def test_an_error_in_a_modes_own_code_gets_its_traceback(shell, tmp_path, name, source, error):
    (tmp_path / "mine.py").write_text(source)
    code, output, errors = shell(*RUN, "--mode", name, "probe.py")
    assert (code, output) == (1, "")
    assert 'mine.py", line 2' in errors
    assert error in errors
    assert "Name a class" not in errors


def test_it_works_under_torchrun(shell):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    code, output, errors = shell(*torchrun, *loopback, *RUN[1:], "--device", "meta", "probe.py")
    assert (code, output.count("meta"), output.count("cpu")) == (0, 2, 2), errors


def test_the_demo_trains_and_prints_the_stack(shell):
    code, output, errors = shell(sys.executable, ROOT / "examples/demo.py")
    losses = [float(line.split()[-1]) for line in output.splitlines() if "loss" in line]
    assert code == 0, errors
    assert losses[-1] < losses[0] / 10
    assert "on meta" in output
    assert "CountLinear" in output


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_when_installed_outside_the_checkout(shell, tmp_path, source):
    def must(*command):
        code, output, errors = shell(*command)
        assert code == 0, errors
        return output

    must("git", "clone", "-q", ROOT, "clone")
    package = f"git+{(tmp_path / 'clone').as_uri()}"
    if source == "wheel":
        must(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone")
        (package,) = (tmp_path / "dist").glob("*.whl")
    must(sys.executable, "-m", "venv", "env")
    must("env/bin/pip", "install", "--no-deps", package)
    shutil.rmtree(tmp_path / "clone")
    # Borrows torch. A path in a .pth file does not bring along the editable install found there.
    (packages,) = (tmp_path / "env/lib").glob("*/site-packages")
    (packages / "torch.pth").write_text(str(Path(pytest.__file__).parents[1]))

    assert must("env/bin/modestack", "run", "--device", "meta", "probe.py") == "meta 1\ncpu 1\n"
    assert (packages / "modestack/py.typed").exists()
