"""Backward for an accelerator's tensors runs on a thread of autograd's. True of CUDA and of sim."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


def thread_of_hook(tensor, root):
    threads = []
    tensor.register_hook(lambda grad: threads.append(threading.get_ident()))
    root.backward()
    return threads[0]


def test_the_device_thread_lives_on_between_calls(device):
    leaves = [torch.ones(1, device=device, requires_grad=True) for _ in range(2)]
    first, second = (thread_of_hook(x, x.sin().cpu()) for x in leaves)
    assert first == second != threading.get_ident()


def test_cpu_nodes_of_the_same_graph_run_on_the_callers_thread(device):
    x = torch.ones(1, requires_grad=True)
    assert thread_of_hook(x, x.to(device).sin()) == threading.get_ident()


def test_multithreading_can_be_turned_off(device):
    x = torch.ones(1, device=device, requires_grad=True)
    with torch.autograd.set_multithreading_enabled(False):
        assert thread_of_hook(x, x.sin()) == threading.get_ident()


def test_a_graph_may_pass_through_a_second_device(device):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    x = torch.ones(1, device=device, requires_grad=True)
    (x.to(f"{device.type}:{1 - device.index}") * 3).to(device).backward()
    assert x.grad.item() == 3
    assert thread_of_hook(x, x.sin()) != threading.get_ident()


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_in_a_nested_backward_reaches_the_caller(device, error):
    def fail(grad):
        raise error("from the hook")

    inner, outer = (torch.ones(1, device=device, requires_grad=True) for _ in range(2))
    inner.register_hook(fail)
    outer.register_hook(lambda grad: inner.backward())
    with pytest.raises(error, match="from the hook"):
        (outer * 2).backward()


def test_each_of_several_threads_gets_its_own_error(device):
    def caught(key):
        x = torch.ones(1, device=device, requires_grad=True)
        x.register_hook(lambda grad: {}[key])
        with pytest.raises(KeyError) as error:
            (x * 2).backward()
        return error.value.args[0]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(caught, range(300))) == list(range(300))


def test_sim_trains_when_it_is_enabled_after_a_first_backward(device):
    if device.type != "sim":
        pytest.skip("needs sim")
    script = """
import torch, modestack as ms
torch.ones(1, requires_grad=True).backward()
ms.testing.enable_sim()
x = torch.ones(1, device="sim", requires_grad=True)
(x * 3).backward()
assert x.grad.item() == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)
