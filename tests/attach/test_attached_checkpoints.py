"""An attached mode is on in a recompute as it was in the forward."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import modestack as ms
from helpers.attached_models import (
    EVERYWHERE,
    Block,
    Names,
    Net,
    PlainTimes,
    Times,
    by_hand,
    gradients,
    inputs,
    results,
)

CHOICES = [("", EVERYWHERE), (None, EVERYWHERE), ("blocks.1", ["blocks.1"])]


def nested(function, x, **options):
    return checkpoint(partial(checkpoint, function, **options), x, **options)


@pytest.fixture(params=[False, True], ids=["non-reentrant", "reentrant"])
def reentrant(request):
    return request.param


@pytest.fixture(params=[checkpoint, ms.checkpoint, nested], ids=["torch's", "ours", "nested"])
def model(request, reentrant, either, ms_device):
    model = Net().to(ms_device)
    model.run = partial(request.param, use_reentrant=reentrant)
    return model


pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


def test_gradients_are_right(model, ms_device):
    for where, names in CHOICES:
        expected = results(by_hand(*names), ms_device)
        for mode in (Times(), PlainTimes()):
            with ms.attach(model, mode, where):
                assert_close(results(model, ms_device), expected)
                assert_close(results(copy.deepcopy(model), ms_device), expected)


def test_what_changes_before_backward_does_not_reach_the_recompute(model, ms_device):
    for where, names in CHOICES:
        model.zero_grad()
        with ms.attach(model, mode := Times(), where):
            output = model(inputs(ms_device))
        mode.k = 5.0
        with ms.attach(model, Times(7.0)):
            assert_close(gradients(model, output), results(by_hand(*names), ms_device))
        assert not any("forward" in vars(module) for module in model.modules())


def test_a_mode_that_was_not_on_in_the_forward_is_off_in_the_recompute(model, ms_device):
    expected = results(Net(), ms_device)
    output = model(inputs(ms_device))
    ms.attach(model, mode := Times(), Block)
    assert_close(gradients(model, output), expected)
    model.zero_grad()
    with ms.suspend(mode):
        output = model(inputs(ms_device))
    assert_close(gradients(model, output), expected)


@pytest.mark.parametrize("where", ["", Block, "*.fc"])
def test_names_are_the_same_in_the_recompute(model, ms_device, where):
    ms.attach(model, mode := Names(), where)
    results(torch.nn.Sequential(model), ms_device)
    assert mode.seen[:3] == ["blocks.0.fc", "blocks.1.fc", "blocks.2.fc"]
    assert list(dict.fromkeys(mode.seen[3:])) == mode.seen[2::-1]


def test_a_mode_is_asked_once_for_each_checkpoint(either, reentrant):
    class Off(Names):
        asked = 0

        def for_recompute(self):
            self.asked += 1

    for run in (checkpoint, ms.checkpoint):
        model = Net()
        model.run = partial(run, use_reentrant=reentrant)
        with ms.attach(model, mode := Off(), Block):
            results(model)
        assert (mode.asked, len(mode.seen)) == (4, 3)


def test_installing_and_attaching_may_end_in_either_order():
    model, expected = Net(), results(by_hand(*EVERYWHERE))
    model.run = partial(checkpoint, use_reentrant=False)
    with ms.attach(model, Times(), ""):
        ms.install()
    try:
        with Times():
            assert_close(results(model), expected)
        ms.attach(model, Times(), "")
    finally:
        ms.uninstall()
    assert_close(results(model), expected)


class OwnCheckpoint(torch.autograd.Function):
    """As DeepSpeed has one."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(gradient)
        return None, x.grad


class OwnCheckpointed(Block):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return OwnCheckpoint.apply(self.block, x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("where", [None, "block"])
def test_another_librarys_checkpoint_gives_the_right_gradients_or_a_warning(where):
    net, x = OwnCheckpointed(), torch.ones(4, requires_grad=True)
    with ms.attach(net, Times(), where=""), pytest.warns(UserWarning, match="OwnCheckpoint is not"):
        net(x)
    with ms.attach(net, Times(), where):
        net(x).sum().backward()
    assert_close(x.grad, torch.autograd.grad(torch.sin(net.block.fc(x) * 3).sum(), x)[0])
