"""Ctrl-C at every point of a call, an entry and an exit."""

import itertools
import random
import signal
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

import modestack as ms
from helpers.sample_modes import (
    Around,
    Descending,
    Idle,
    OwnEnter,
    PlainScale,
    Scale,
    Shift,
    Spy,
    interrupted,
    lands_on,
    modes_on,
    raw_stack,
)

X = torch.ones(2)


@contextmanager
def surroundings():
    ms.set_default_device("cpu")
    with Scale(2), ms.use(PlainScale(3)), Shift(1), Spy():
        yield
    ms.set_default_device(None)
    assert raw_stack() == []


def seen():
    return lands_on(), [type(mode) for mode in modes_on()], torch.ones(1, device="cpu").item()


@ms.isolated
def steps():
    with Idle():
        yield


@pytest.mark.parametrize("call", [X.cos, lambda: torch.ones(1), ms.isolated(X.cos)])
def test_an_interrupted_call_changes_nothing(call):
    with surroundings():
        before = raw_stack()
        for point in itertools.count():
            stopped = interrupted(call, point)
            assert raw_stack() == before, point
            if not stopped:
                break
    assert point > 10


@pytest.mark.parametrize("make", [lambda: ms.device("meta"), Scale, ms.suspend_all])
def test_an_interrupted_call_closes_the_scopes_of_its_handler(make):
    scope = make()
    with surroundings(), Around(lambda: [scope]), Idle() as top:
        before = seen()
        for point in itertools.count():
            stopped = interrupted(X.sin, point)
            assert seen() == before and modes_on()[-1] is top, point
            if not stopped:
                break


def test_an_interrupted_descent_changes_nothing(installed):
    with surroundings(), Descending():
        F.softsign(X)  # This fills the caches, so that the points do not move.
        before = raw_stack()
        for point in itertools.count():
            stopped = interrupted(lambda: F.softsign(X), point)
            assert raw_stack() == before, point
            if not stopped:
                break
    assert point > 100


def test_an_entry_that_torch_pushes_back_after_a_descent_does_nothing_and_is_dropped():
    class Peek(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            beneath.extend(raw_stack())
            return func(*args, **(kwargs or {}))

    beneath = []
    with Idle():
        with Peek(), Spy(descend=True) as spy:
            F.softsign(X)
        torch._C._push_on_torch_function_stack(beneath[0])
        spy.seen.clear()
        F.softsign(X)
        assert spy.seen == []
    assert raw_stack() == []
    torch._C._push_on_torch_function_stack(beneath[0])
    assert (ms.stack(), raw_stack()) == ((), [])


def test_any_exception_closes_the_scopes_that_its_handler_could_not_leave():
    class TimesOut(ms.Mode):
        @ms.handles(torch.sin)
        def sin(self, call):
            ms.device("meta").__enter__()
            raise TimeoutError

    with surroundings(), TimesOut():
        before = seen()
        with pytest.raises(TimeoutError):
            X.sin()
        assert seen() == before


SCOPES = {
    "device": lambda: ms.device("meta"),
    "mode": lambda: Scale(5),
    "use": lambda: ms.use(Scale(5), PlainScale(7)),
    "use below": lambda: ms.use(Shift(5), PlainScale(7), below=Scale),
    "use with own enter": lambda: ms.use(OwnEnter(), Scale(5), ms.device("meta")),
    "suspend": lambda: ms.suspend(Scale),
    "restore": lambda: ms.isolated(lambda: (Idle().__enter__(), ms.snapshot())[1])().restore(),
}


@pytest.mark.parametrize("name", SCOPES)
@pytest.mark.parametrize("step", ["entry", "exit", "exit out of order"])
def test_an_interrupted_scope_is_wholly_open_or_wholly_closed(name, step):
    outcomes = set()
    with surroundings():
        scope, later = SCOPES[name](), ms.use()
        closed = seen()
        with scope:
            opened = seen()
        for point in itertools.count():
            if step == "entry":
                stopped = interrupted(scope.__enter__, point)
            else:
                scope.__enter__()
                overlaps = step == "exit out of order" and name != "restore"
                if overlaps:
                    later.__enter__()
                stopped = interrupted(lambda: scope.__exit__(None, None, None), point)
                if overlaps:
                    later.__exit__(None, None, None)
            found = seen()
            assert found in (opened, closed), point
            outcomes.add(found == opened)
            if found == opened:
                scope.__exit__(None, None, None)
            assert seen() == closed
            with pytest.raises(ms.StackError, match="not open"):
                scope.__exit__(None, None, None)
            if not stopped:
                break
    assert outcomes == {True, False}


def test_an_interrupted_generator_leaves_nothing_with_its_caller():
    with surroundings():
        before = seen()
        for point in itertools.count():
            generator = steps()
            stopped = interrupted(generator.__next__, point)
            assert seen() == before, point
            generator.close()
            if not stopped:
                break


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends a signal")
def test_real_signals():
    scope, rng = ms.device("meta"), random.Random(0)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with surroundings():
            before = seen()
            for _ in range(400):
                try:
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(2e-5, 3e-4))
                    while True:
                        X.cos()
                        with scope:
                            X.cos()
                except KeyboardInterrupt:
                    pass
                if lands_on() == "meta":
                    scope.__exit__(None, None, None)
                assert seen() == before
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("call", [lambda: F.relu(X), lambda: F.softsign(X)])
def test_after_install_an_interrupt_in_a_python_function_loses_no_mode(installed, call):
    with surroundings():
        before = raw_stack()
        for point in itertools.count():
            stopped = interrupted(call, point)
            assert raw_stack() == before, point
            if not stopped:
                break
        with pytest.raises(IndexError):
            F.softmax(X, dim=3)
        assert raw_stack() == before


def test_an_interrupted_setter_keeps_the_compilers_copy_of_the_default_true():
    for point in itertools.count():
        ms.set_default_device("cpu")
        stopped = interrupted(lambda: ms.set_default_device("meta"), point)
        assert torch.utils._device.CURRENT_DEVICE.type == lands_on(), point
        if not stopped:
            break
    ms.set_default_device(None)


def open_and_close():
    with ms.device("cpu"), ms.use(Idle()):
        pass


def run_own_enter_and_exit():
    with ms.use(OwnEnter(), OwnEnter()):
        pass


@pytest.mark.parametrize(
    "change",
    [
        open_and_close,
        run_own_enter_and_exit,
        lambda: list(steps()),
        lambda: ms.set_default_device(None),
    ],
)
def test_a_mode_that_a_signal_handler_enables_during_a_change_stays_on(change):
    def signal_at_point(frame, event, _):
        if event in ("call", "c_return") and next(events) == point:
            handles.append(ms.enable(Scale(5)))

    for point in itertools.count():
        events, handles = itertools.count(), []
        sys.setprofile(signal_at_point)
        try:
            change()
        finally:
            sys.setprofile(None)
        if not handles:
            break
        assert seen() == ("cpu", [Scale], 5), point
        handles[0].remove()
        assert raw_stack() == []
    assert point > 10
