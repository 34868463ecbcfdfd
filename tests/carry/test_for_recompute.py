"""`Mode.for_recompute` says what is on in a mode's place when a checkpoint is recomputed."""

import copy
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import modestack as ms


class Times(ms.Mode):
    k = 1

    @ms.handles(torch.clone)
    def times(self, call):
        return call["input"] * torch.full_like(call["input"], self.k)

    def for_recompute(self):
        return copy.copy(self)


class ThirdCall(ms.Mode):
    calls = 0

    @ms.handles(torch.clone)
    def count(self, call):
        self.calls += 1
        return call["input"] * torch.full_like(call["input"], 5 if self.calls == 3 else 1)

    def for_recompute(self):
        torch.ones(1).clone()  # A copy of a mode's tensors must not count.
        return copy.copy(self)


class Answers(ms.Mode):
    def __init__(self, answer):
        self.answer, self.asked, self.calls = answer, 0, 0

    @ms.handles(torch.sin)
    def count(self, call):
        self.calls += 1
        return call.proceed()

    def for_recompute(self):
        self.asked += 1
        return self.answer


@pytest.fixture(params=["ours", "ours, installed", "torch's, installed"])
def function(request):
    if "installed" in request.param:
        request.getfixturevalue("installed")
    return ms.checkpoint if "ours" in request.param else checkpoint


@pytest.fixture(params=[False, True], ids=["non-reentrant", "reentrant"])
def run(request, function):
    return partial(function, use_reentrant=request.param)


@pytest.fixture
def x(ms_device):
    return torch.ones(1, device=ms_device, requires_grad=True)


def test_each_checkpoint_keeps_the_state_that_it_started_with(run, x):
    with Times() as mode:
        mode.k = 2
        y = run(torch.clone, x)
        mode.k = 3
        y = run(lambda y: run(torch.clone, y), y)
    mode.k = 7
    y.backward()
    assert x.grad.item() == 6


def test_calls_are_counted_alike_in_every_recompute(run, x):
    with ThirdCall() as mode:
        y = run(lambda y: y.clone().clone(), run(torch.clone, x))
    y.backward(retain_graph=True)
    assert (x.grad.item(), mode.calls) == (5, 3)


def test_none_turns_the_mode_off(run, x):
    mode = Answers(None)
    with mode, mode:
        run(torch.sin, x).backward()
    assert mode.calls == 2


def test_any_mode_may_take_its_place(run, x):
    class Plain(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen = []
    with Answers(Plain()):
        run(torch.sin, x).backward()
    assert seen.count(torch.sin) == 1


def test_a_wrong_answer_is_an_error_as_the_checkpoint_starts(run, x):
    with Answers({"k": 2}) as mode:
        with pytest.raises(TypeError, match=r"Answers.for_recompute\(\) returned"):
            run(torch.sin, x)
        assert [layer.mode for layer in ms.stack()] == [mode]
