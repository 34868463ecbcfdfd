"""Messages pair up in backward, whichever threads make and run autograd's nodes."""

import copy
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from helpers.one_process import whole
from helpers.ranks import DEVICE, randn
from modestack.distributed import on_mesh, shard

pytestmark = pytest.mark.ranks(2)


def blocks():
    """Every halo has the same size, so a swap of two would raise no error."""
    torch.manual_seed(0)
    layers = [
        layer
        for _ in range(3)
        for layer in (nn.Conv2d(2, 2, 3, padding=1), nn.GELU(), nn.AvgPool2d(3, 1, 1))
    ]
    return nn.Sequential(*layers).to(DEVICE, torch.float64)


def make_nodes(count):
    """Moves this thread's counter of nodes on, and returns where it stands."""
    x = torch.ones((), device="cpu", requires_grad=True)
    with torch.enable_grad():
        return [x.neg().grad_fn._sequence_nr() for _ in range(count + 1)][-1]


def skew(elsewhere):
    """Puts the other thread's counter behind this one's on rank 0, and ahead of it on rank 1."""
    lead = elsewhere(lambda: make_nodes(0)) - make_nodes(0)
    missing = (2000 if dist.get_rank() else -2000) - lead
    elsewhere(lambda: make_nodes(missing)) if missing > 0 else make_nodes(-missing)


def in_backward(function):
    """Calls `function` on the thread that runs backward for the device."""
    found, x = [], torch.ones((), device=DEVICE, requires_grad=True)
    y = x.neg()
    y.register_hook(lambda _: found.append(function()))
    y.backward()
    return found[0]


def slope_by_grad(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def slope_by_backward(y, x):
    y.backward(torch.ones_like(y), create_graph=True, inputs=[x])
    return x.grad


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("slope_of", [slope_by_grad, slope_by_backward])
@pytest.mark.parametrize("thread", ["autograd's", "the user's"])
def test_a_data_term_and_a_derivative_term_give_one_processs_gradients(ms_mesh, slope_of, thread):
    if thread == "autograd's" and in_backward(threading.get_ident) == threading.get_ident():
        pytest.skip("backward has no thread of its own on this device")
    model, x = blocks(), randn(2, 2, 5, 12).requires_grad_()
    reference = copy.deepcopy(model)
    data, y = reference(x.detach().cos()).square().sum(), reference(x)
    (data + y.sin().sum() + slope_of(y, x).square().sum()).backward()

    with ThreadPoolExecutor(1) as pool:

        def on_pool(function):
            return pool.submit(function).result()

        is_users = thread == "the user's"
        skew(on_pool if is_users else in_backward)
        with on_mesh(ms_mesh, strict=True):
            sharded = shard(x.detach(), -1).requires_grad_()
            data, y = model(sharded.detach().cos()).square().sum(), model(sharded)
        slope = on_pool(lambda: slope_of(y, sharded)) if is_users else slope_of(y, sharded)
    with on_mesh(ms_mesh, strict=True):
        loss = data + y.sin().sum() + slope.square().sum()
    loss.backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert_close(whole(sharded.grad), x.grad)


def test_a_graph_that_leaves_the_device_runs_on_one_thread(ms_mesh):
    model, x, threads = blocks(), randn(2, 2, 5, 12), set()
    reference = copy.deepcopy(model)

    def loss_of(model, x):
        here, there = model(x).sum(), model(x.cos()).cpu().square().sum()
        for term in (here, there):
            term.register_hook(lambda _: threads.add(threading.get_ident()))
        return here + there.to(DEVICE)

    loss_of(reference, x).backward()
    threads.clear()
    with on_mesh(ms_mesh, strict=True):
        loss = loss_of(model, shard(x, -1))
    loss.backward()
    assert threads == {threading.get_ident()}
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def test_a_graph_with_no_dtensor_keeps_its_numbers(ms_mesh):
    with on_mesh(ms_mesh):
        x = torch.ones(2, requires_grad=True)
    slope = slope_by_grad(x.sin(), x)
    assert slope.grad_fn._sequence_nr() < in_backward(lambda: make_nodes(0))


@pytest.mark.ranks(3)
def test_parameters_hooks_run_in_one_processs_order_though_a_shard_is_empty(ms_mesh):
    def block():
        return nn.Conv2d(2, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2, affine=False)

    model = nn.Sequential(*(layer for _ in range(10) for layer in block())).to(DEVICE).double()
    x, order = randn(2, 2, 4, 4), []
    for i, parameter in enumerate(model.parameters()):
        parameter.register_post_accumulate_grad_hook(lambda _, i=i: order.append(i))
    model(x).square().sum().backward()
    with on_mesh(ms_mesh):
        model(shard(x, -1)).square().sum().backward()
    assert order[10:] == order[:10]


def test_only_a_process_with_a_sharded_graph_still_to_run_walks_other_graphs(ms_mesh):
    def walks():
        """Whether Python code looks at the nodes of a graph that has no DTensor."""
        x = torch.ones(2, requires_grad=True)
        loss, called = x.sin().sum(), []
        sys.setprofile(lambda frame, *_: called.append((frame.f_code, frame.f_back)))
        try:
            loss.backward()
        finally:
            sys.setprofile(None)
        callers = [caller for code, caller in called if code.co_name == "nodes_behind"]
        return any("distributed" in caller.f_globals["__name__"] for caller in callers)

    gc.collect()  # Earlier tests in this process may have left graphs.
    with on_mesh(ms_mesh):
        loss = blocks()(shard(randn(2, 2, 5, 12), -1)).sum()
    assert walks()
    loss.backward()
    assert not walks()
