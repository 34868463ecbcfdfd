"""Checkpoints and backward."""

import itertools
from contextlib import ExitStack

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import modestack as ms
from helpers.sample_modes import Descending, PlainScale, Scale, lands_on, modes_on, raw_stack


@pytest.fixture(params=["ours", "ours, installed", "torch's, installed"])
def run(request):
    if "installed" in request.param:
        request.getfixturevalue("installed")
    return ms.checkpoint if request.param.startswith("ours") else checkpoint


def times_ones(x):
    return x * torch.ones(1, device=x.device)


@pytest.mark.parametrize("make", [Scale, PlainScale])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    "scope", [lambda: ms.use(), lambda: ms.device("meta"), lambda: torch.device("meta")]
)
def test_a_recompute_has_the_forwards_stack(run, make, reentrant, inside, scope, ms_device):
    def function(x):
        devices.append(lands_on())
        return times_ones(x)

    devices, x = [], torch.ones(1, device=ms_device, requires_grad=True)
    ms.set_default_device("cpu")
    with scope(), make(3):
        y = run(function, x, use_reentrant=reentrant)
        if inside:
            y.backward()
        ms.check()
    if not inside:
        with make(5):
            y.backward()
    assert (y.item(), x.grad.item()) == (3, 3)
    assert devices == devices[:1] * 2
    assert len(raw_stack()) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_nest_and_can_be_recomputed_twice(run, reentrant, ms_device):
    def outer(x):
        with Scale(2):
            return run(times_ones, times_ones(x), use_reentrant=reentrant)

    x = torch.ones(1, device=ms_device, requires_grad=True)
    with Scale(3):
        y = run(outer, x, use_reentrant=reentrant)
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad == 72


def test_checkpoint_sequential_is_carried(installed, ms_device):
    x = torch.ones(1, device=ms_device, requires_grad=True)
    with Scale(3):
        y = checkpoint_sequential([times_ones] * 4, 2, x, use_reentrant=False)
    y.backward()
    assert x.grad == 81


def test_checkpoint_passes_on_keywords(ms_device):
    x = torch.ones(1, device=ms_device, requires_grad=True)
    ms.checkpoint(lambda x, by: x * by, x, by=4, preserve_rng_state=False).backward()
    assert x.grad == 4


class Tagged(torch.Tensor):
    pass


STARTS = {
    "method": lambda y, x: y.backward(),
    "function": lambda y, x: torch.autograd.backward(y),
    "grad": lambda y, x: torch.autograd.grad(y, x),
    "subclass": lambda y, x: y.as_subclass(Tagged).backward(),
}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("scope", [ms.device, torch.device])
def test_backward_has_the_device_but_no_modes(start, scope, either, ms_device):
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            with ms.device("cpu"):
                assert lands_on() == "cpu"
            seen.append((lands_on(), modes_on()))
            return grad * 2

    seen, x = [], torch.ones((), device=ms_device, requires_grad=True)
    y = Probe.apply(x)
    y.register_hook(lambda grad: seen.append((lands_on(), modes_on())))
    ms.set_default_device("cpu")
    with Scale(), scope("meta"), PlainScale(), Descending():
        before = ms.stack()
        STARTS[start](y, x)
        assert ms.stack() == before
    assert seen == [("meta", [])] * 2


def test_a_mode_from_context_fn_goes_on_top_in_the_recompute_too(run, ms_device):
    x = torch.ones(1, device=ms_device, requires_grad=True)
    with Scale(2):
        y = run(times_ones, x, use_reentrant=False, context_fn=lambda: (PlainScale(), PlainScale()))
    y.backward()
    assert (y.item(), x.grad.item()) == (6, 6)


@pytest.mark.parametrize("default", [None, "cpu"])
def test_a_default_set_in_a_hook_ends_with_it_as_in_torch(default, ms_device):
    y = torch.ones((), device=ms_device, requires_grad=True) * 2
    y.register_hook(lambda grad: (ms.set_default_device("meta"), grad)[1])
    ms.set_default_device(default)
    y.backward()
    ms.check()
    assert lands_on() == torch.get_default_device().type == "cpu"


def test_an_isolated_step_that_recomputes_keeps_its_callers_mode(ms_device):
    @ms.isolated
    def step():
        ms.checkpoint(times_ones, torch.ones(1, device=ms_device).requires_grad_()).backward()

    with PlainScale(3):
        step()
        assert torch.ones(1) == 3


def test_checkpoints_under_either_kind_of_device_scope_in_any_order(run, ms_device):
    x = torch.ones((), device=ms_device, requires_grad=True)
    scopes = [lambda device: ms.use(), ms.device, torch.device]
    for forward, backward in itertools.product(scopes * 2, scopes):
        with forward(ms_device):
            y = run(torch.sin, x, use_reentrant=False)
        with backward(ms_device):
            y.backward()
        assert raw_stack() == []
    torch.testing.assert_close(x.grad, x.detach().cos() * 18)


def test_torchs_checkpoint_recomputes_on_the_device_without_install(ms_device):
    def function(x):
        devices.append(lands_on())
        return x.sin()

    devices, x = [], torch.ones((), device=ms_device, requires_grad=True)
    for scope in (ms.device, torch.device) * 2:
        with scope("meta"):
            y = checkpoint(function, x, use_reentrant=False)
        with ms.device("cpu"):
            y.backward()
    assert (devices, raw_stack()) == (["meta"] * 8, [])


class ChangeOnes(TorchDispatchMode):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return self.change(result) if func is torch.ops.aten.ones.default else result


def selective():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)


@pytest.mark.parametrize("options", [{}, {"use_reentrant": True}, {"context_fn": selective}])
@pytest.mark.parametrize("still_on", [0, 1, 2])
def test_our_checkpoint_recomputes_under_each_dispatch_mode_once(
    options, still_on, either, ms_device
):
    x = torch.ones(1, device=ms_device, requires_grad=True)
    modes = [ChangeOnes(lambda t: t * 3), ChangeOnes(lambda t: t + 1)]
    with modes[0], modes[1]:
        y = ms.checkpoint(times_ones, x, **options)
    gradient = torch.ones_like(y)
    with ExitStack() as scopes:
        for mode in modes[len(modes) - still_on :]:
            scopes.enter_context(mode)
        y.backward(gradient)
    assert (y.item(), x.grad.item()) == (4, 4)
    assert not torch._C._len_torch_dispatch_stack()


def test_torchs_checkpoint_still_drops_a_dispatch_mode(installed, ms_device):
    x = torch.ones(1, device=ms_device, requires_grad=True)
    with ChangeOnes(lambda t: t * 3):
        y = checkpoint(times_ones, x, use_reentrant=False)
    y.backward()
    assert x.grad == 1


def test_a_new_instance_of_a_dispatch_mode_in_backward_does_not_double_it(ms_device):
    x = torch.ones(1, device=ms_device, requires_grad=True)
    with ChangeOnes(lambda t: t * 3):
        y = ms.checkpoint(times_ones, x)
    gradient = torch.ones_like(y)
    with ChangeOnes(lambda t: t * 3):
        y.backward(gradient)
    assert x.grad == 3


def test_each_hook_may_save_set_and_restore_the_default(installed, ms_device):
    def hook(grad):
        saved = torch.get_default_device()
        torch.set_default_device("meta")
        seen.append(lands_on())
        torch.set_default_device(saved)
        seen.append(lands_on())

    seen, y = [], torch.ones((), device=ms_device, requires_grad=True)
    for _ in range(2):
        y = y * 2
        y.register_hook(hook)
    ms.set_default_device("cpu")
    y.backward()
    assert seen == ["meta", "cpu"] * 2
