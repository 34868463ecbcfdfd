"""What can be shown of a CUDA default with no GPU. The rest is in accelerator/."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import modestack as ms


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_auto_is_cpu_whatever_the_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "5")
    ms.set_default_device("auto")
    assert ms.set_default_device(None) == torch.device("cpu")


def test_a_sample_is_moved_to_the_second_gpu():
    with FakeTensorMode(), ms.device("cuda:1"):
        assert torch.empty(2).device == torch.device("cuda:1")
        assert torch.randn(2, generator=torch.Generator()).device == torch.device("cuda:1")


def test_an_mps_default_has_the_index_that_its_tensors_have():
    with FakeTensorMode(), ms.device("mps"):
        assert ms.get_default_device() == torch.empty(2).device == torch.device("mps:0")


def test_a_pinned_factory_asks_for_the_host():
    class Asked(Exception):
        pass

    class Refuse(TorchDispatchMode):  # before torch looks for a driver to pin with
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise Asked(kwargs["device"].type, kwargs["pin_memory"])

    with ms.device("cuda:1"), Refuse(), pytest.raises(Asked, match="'cpu', True"):
        torch.empty(4, pin_memory=True)


def test_naming_a_default_starts_no_backend():
    script = """
import torch
def started(*args):
    raise SystemExit("started")
torch.cuda._lazy_init = torch.cuda.current_device = started
torch.accelerator.current_device_index = torch.accelerator.set_device_index = started
import modestack as ms
for name in ("cuda", "cuda:1"):
    ms.set_default_device(name)
    print(ms.get_default_device())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["cuda", "cuda:1"]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="accelerator/ runs it there")
def test_the_example_trains_on_cpu():
    example = Path(__file__).parents[2] / "examples" / "train_anywhere.py"
    command = [sys.executable, "-m", "modestack", "run", "--device", "auto", example]
    last = subprocess.check_output(command, text=True, timeout=300).splitlines()[-1]
    assert last.startswith("epoch 6 on cpu")
    assert float(last.split()[-1]) < 0.2
