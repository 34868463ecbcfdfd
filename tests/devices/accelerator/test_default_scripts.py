"""Whole scripts, in processes of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_anywhere.py"


@pytest.fixture
def python(ms_device, tmp_path):
    """Runs Python, beside a module `header` that enables sim if this process has it."""
    enable = "ms.testing.enable_sim()" if ms_device.type == "sim" else ""
    header = f"import runpy, torch, modestack as ms\n{enable}\n"
    (tmp_path / "header.py").write_text(header)
    (tmp_path / "on_device.py").write_text(  # `-m modestack`, with sim there for "auto" to find
        header + "runpy.run_module('modestack', None, '__main__')"
    )
    if ms_device.type == "cpu":
        pytest.skip("needs an accelerator")

    def run(*args):
        env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, *map(str, args)]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=300)

    return run


def losses(output, device):
    found = re.findall(rf"epoch (\d) on {device.type}:0: held-out loss (\S+)", output)
    return {int(epoch): float(loss) for epoch, loss in found}


@pytest.mark.slow_on_sim
def test_the_example_trains_alone_and_resumes_on_two_ranks(python, ms_device):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    example = ["on_device.py", "run", "--device", "auto", EXAMPLE, "--epochs"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]

    straight = losses(python(*example, 4), ms_device)
    assert straight[4] < straight[1] / 2
    resumed = losses(python(*example, 2, "--checkpoint", "saved.pt"), ms_device)
    later = losses(python(*torchrun, *example, 4, "--checkpoint", "saved.pt"), ms_device)
    assert list(later) == [3, 4]
    assert resumed | later == pytest.approx(straight, abs=2e-3)


def test_spawned_workers_build_cpu_batches_too(python, ms_device, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import torch
loop = torch.utils.data._utils.worker._worker_loop
from header import ms
ms.set_default_device({ms_device.type!r})

def rank(index, sent):
    assert sent.device.type == {ms_device.type!r} and sent.tolist() == [0, 1]
    assert torch.utils.data._utils.worker._worker_loop is loop
    print(torch.ones(1).device.type)
    for how in ("spawn", "forkserver"):
        (batch,) = torch.utils.data.DataLoader([3], num_workers=1, multiprocessing_context=how)
        print(batch.device, batch.item())

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank, args=(torch.arange(2),))
""")
    assert python("script.py").split() == [ms_device.type, "cpu", "3", "cpu", "3"]


def test_run_turns_sim_on_when_it_is_named(python, ms_device, tmp_path):
    (tmp_path / "script.py").write_text("import torch; print(torch.ones(1).device)")
    output = python("-m", "modestack", "run", "--device", ms_device.type, "script.py")
    assert output.split() == [f"{ms_device.type}:0"]
