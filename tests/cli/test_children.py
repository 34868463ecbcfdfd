"""`modestack run --children`, with real processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RUN = [sys.executable, "-m", "modestack", "run"]
MODE = ["--mode", "mine:Longer(3, dtype=torch.float64)"]

FILES = {
    # The mode's module needs another, which imports torch before it has defined anything.
    "first": "import torch\nONES = torch.ones",
    "mine": """
from first import ONES
import modestack as ms

class Longer(ms.Mode):
    def __init__(self, factor, dtype):
        self.factor, self.dtype = factor, dtype

    @ms.handles(ONES)
    def ones(self, call):
        return call.proceed(size=(self.factor * call["size"][0],), dtype=self.dtype)
""",
    "probe": """
import os

def show(name):
    import torch
    x = torch.ones(1)
    os.write(1, f"{name} {x.device.type} {len(x)} {x.dtype}\\n".encode())

if __name__ == "__main__":
    show("probe")
""",
    "site/sitecustomize": "import sys; sys.customized = True",
}


@pytest.fixture
def run(tmp_path):
    def run(options, script, *program):
        for name, text in {**FILES, "script": script}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / f"{name}.py").write_text(text)
        path = os.pathsep.join([str(tmp_path / "site"), str(Path(__file__).parents[2])])
        done = subprocess.run(
            [*RUN, *options, *program, "script.py"],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": path},
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert done.returncode == 0, done.stderr
        return sorted(done.stdout.splitlines())

    return run


def lines(*names, device="meta"):
    return sorted(f"{name} {device} 3 torch.float64" for name in names)


PYTHON = """
import subprocess, sys
def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], **{"check": True, **options})
"""


def test_a_grandchild_gets_the_settings_and_a_child_without_torch_is_left_alone(run):
    child = PYTHON + "python('-c', 'import first, probe; probe.show(1)')\n"
    child += "assert sys.customized and 'torch' not in sys.modules"
    assert run(["--children", "--device=meta", *MODE], f"{PYTHON}python('-c', {child!r})") == lines(
        1
    )


@pytest.mark.slow
def test_without_the_option_a_child_gets_nothing(run):
    output = run(["--device=meta", *MODE], PYTHON + "python('probe.py')")
    assert output == ["probe cpu 1 torch.float32"]


@pytest.mark.slow
def test_it_does_not_matter_how_or_where_a_child_imports_torch(run):
    script = """
import os
python("-c", "import modestack, probe; probe.show('modestack')")
python("-c", "import importlib, probe; importlib.import_module('torch.nn'); probe.show('dynamic')")
python(os.path.abspath("probe.py"), cwd="site")
python("-m", "modestack", "run", "--mode", "mine:Longer(3, torch.float64)", "probe.py")

code = "import threading; t = threading.Thread(target=__import__, args=['torch']); "
code += "t.start(); t.join()"
assert b"on another thread" in python("-c", code, capture_output=True).stderr
os.remove("mine.py")
failed = python("probe.py", check=False, capture_output=True)
assert failed.returncode and b"cannot give this process" in failed.stderr
"""
    output = run(["--children", "--device=meta", *MODE], PYTHON + script)
    assert output == lines("modestack", "dynamic", "probe", "probe")


@pytest.mark.slow
def test_multiprocessing_gets_them_once_and_loader_workers_stay_on_the_cpu(run):
    script = """
import multiprocessing, torch
from probe import show

if __name__ == "__main__":
    for method in ("spawn", "forkserver", "fork"):
        if method != "fork":  # As with CUDA, a forked child cannot use the device.
            process = multiprocessing.get_context(method).Process(target=show, args=[method])
            process.start()
            process.join()
        options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": method}
        list(torch.utils.data.DataLoader(["worker"], collate_fn=show, **options))
"""
    expected = lines("spawn", "forkserver", device="sim") + lines("worker", device="cpu") * 3
    assert run(["--children", "--device=sim", *MODE], script) == expected


@pytest.mark.slow
def test_torchruns_ranks_get_them(run):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = "import os, probe; probe.show(os.environ['RANK'])"
    assert run(["--children", "--device=meta", *MODE], script, *torchrun) == lines(0, 1)


@pytest.mark.slow
def test_lightnings_other_ranks_get_them(run):
    pytest.importorskip("lightning_fabric")
    script = """
import lightning_fabric, probe
fabric = lightning_fabric.Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
probe.show(fabric.global_rank)
fabric.barrier()
"""
    assert run(["--children", *MODE], script) == lines(0, 1, device="cpu")
